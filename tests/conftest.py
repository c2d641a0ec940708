import contextlib
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.lab import Lab  # noqa: E402
from tests.support.processes import DaemonProcess  # noqa: E402

# `make test-gpu` runs without hypothesis.
with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
    settings.load_profile("seeded")


@pytest.fixture
def folder():
    """Short enough to hold a socket, which pytest's own tmp_path is not."""
    with tempfile.TemporaryDirectory(prefix="tv") as name:
        yield Path(name)


@pytest.fixture
def start_daemon(folder):
    started = []

    def start(**options):
        started.append(DaemonProcess(folder, **options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.stop()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture(scope="session")
def lab():
    with Lab.temporary() as lab:
        yield lab
