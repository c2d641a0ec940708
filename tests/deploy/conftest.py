import pytest

from tests.deploy.sandbox import Sandbox


@pytest.fixture
def sandbox(folder):
    with Sandbox(folder) as sandbox:
        yield sandbox
