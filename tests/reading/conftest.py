import json
import sys

import pandas as pd
import pytest

from tests.support import archives
from tests.support.processes import ROOT, trainvitals
from trainvitals_daemon.archive.format import CSV_TABLES


@pytest.fixture(scope="session")
def looping(tmp_path_factory):
    """The archive of a real run of the recurrent example."""
    archive = tmp_path_factory.mktemp("vitals")
    job = [sys.executable, ROOT / "examples/recurrent_moe.py", "--steps=40"]
    flags = [
        "--config",
        ROOT / "examples/recurrent_moe.toml",
        "--archive",
        archive,
        "--metrics",
        "127.0.0.1:0",
    ]
    done = trainvitals("run", *flags, "--", *job)
    assert done.stderr.endswith(f"trainvitals report {archive / 'recurrent-moe'}\n")
    return archive / "recurrent-moe"


@pytest.fixture(scope="session")
def stored():
    """A table as pandas reads its files, without our reader."""

    def stored(folder, table):
        files = sorted(path for path in folder.glob(f"nodes/*/{table}/**/*") if path.is_file())
        if table in CSV_TABLES:
            return pd.concat(map(pd.read_csv, files), ignore_index=True)
        rows = pd.DataFrame(json.loads(line) for path in files for line in path.read_text().splitlines())
        return rows.drop_duplicates("step", keep="last") if table == "steps" else rows

    return stored


@pytest.fixture(scope="session")
def append():
    return archives.append


@pytest.fixture(scope="session")
def hostile():
    return "_</script><img src=x onerror=alert(1)><b>%{y} $\\oops{$ [bold red]=1+1 \x1b[2J"


@pytest.fixture
def spiky(tmp_path, append, hostile):
    """5,000 steps of two layers, one with a hostile name. Its gradient peaks on step 3,210 alone."""
    steps = [{"step": step, "loss": 2 + 1 / step, "grad_norm": 1.0, "lr": 0.1} for step in range(1, 5001)]
    steps[3209]["grad_norm"] = 77.0
    tensors = [
        {
            "step": step,
            "signal": "grad",
            "name": f"{layer}.{leaf}",
            "layer": layer,
            "count": 4,
            "nonfinite": 0,
        }
        | {"norm": 55.0 if (step, layer, leaf) == (3210, hostile, "weight") else 0.5}
        for step in range(10, 5001, 10)
        for layer in ("layers.0", hostile)
        for leaf in ("weight", "bias")
    ]
    alert = {"step": 3210, "kind": "grad_spike", "severity": "critical", "name": hostile, "message": hostile}
    return append(tmp_path / "vitals/spiky", name=hostile, steps=steps, tensors=tensors, alerts=[alert])
