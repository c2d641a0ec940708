import pytest

EVIDENCE = {"SIGNALS": "default,evidence,grad_local"}


@pytest.fixture(scope="module")
def port(lab):
    def run(layout="single", ranks=1, settings=None, **options):
        return lab.probed("porting.train", ranks, EVIDENCE | (settings or {}), layout=layout, **options)

    return run


@pytest.fixture(scope="module")
def alone(port):
    return port()
