"""`make stack`, which follows a real spike from the demo's ranks to a webhook."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, environment, eventually, get


@pytest.mark.wide
def test_spike_pages_through_prometheus_and_alertmanager(folder):
    log, command = folder / "stack.log", [sys.executable, "-m", "deploy.stack", "--any-ports"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=output, stderr=output) as stack,
    ):
        try:
            wanted = ("pager: firing", "Ctrl-C")
            eventually(lambda: all(it in log.read_text() for it in wanted) or stack.poll() is not None, 300)
        finally:
            stack.terminate()
    printed = log.read_text()

    page = r"pager: firing: demo-\S+: critical gradient spike \(docs/runbook.md#grad_spike\)"
    assert re.search(page, printed), printed
    assert stack.returncode == 0
    for url in re.findall(r"^(?:Daemon|Prometheus|Alertmanager) +(\S+)", printed, re.MULTILINE):
        # Another test's job may have taken the port since, and speaks no HTTP.
        with pytest.raises(OSError, match=r"refused|reset"):
            get(url)
