import json
from pathlib import Path

import pytest

from trainvitals_daemon.errors import UserError
from trainvitals_daemon.source import open_source


@pytest.fixture(scope="session")
def samples():
    return Path(__file__).parent / "samples"


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Opens text, bytes or a JSON value under a name that gives nothing away."""
    path = tmp_path_factory.mktemp("logs") / "log"

    def read(content, all_attempts=False):
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_source(path, all_attempts)

    return read


@pytest.fixture(scope="session")
def refusal(read):
    def refusal(content):
        with pytest.raises(UserError) as error:
            read(content)
        assert "\n" not in str(error.value)
        return str(error.value)

    return refusal


@pytest.fixture(scope="session")
def cells():
    """Some columns of a table, with NaN as a word so that it compares equal."""

    def cells(log, *names, table="steps"):
        rows = [
            tuple("NaN" if row[name] != row[name] else row[name] for name in names) for row in log.rows(table)
        ]
        return rows if len(names) > 1 else [value for (value,) in rows]

    return cells
