"""`trainvitals demo`."""

import importlib.util
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from trainvitals_daemon.cli.launch import launch
from trainvitals_daemon.errors import UserError


def run_demo(flags: Mapping[str, str | None]) -> int:
    if importlib.util.find_spec("torch") is None:
        raise UserError("the demo trains a model, so it needs PyTorch: pip install torch")
    print(
        "Training a 4-layer transformer on Python's own sources, on two ranks. One batch is poisoned.",
        flush=True,
    )
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    outcome = launch(
        [sys.executable, "-m", *launcher, "-m", "trainvitals.demo"],
        None,
        {**flags, "run": time.strftime("demo-%Y%m%d-%H%M%S")},
        {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    from trainvitals_daemon.archive.reader import Run
    from trainvitals_daemon.cli.summary import console, print_summary
    from trainvitals_daemon.page.report import content, page
    from trainvitals_daemon.reports.figures import save_figures

    print_summary(outcome.attempts, suggest_report=False)
    for attempt in outcome.attempts:
        folder = Path(attempt.folder)
        figures = list(save_figures(Run(folder), folder / "figures"))
        console.print(f"  figures    {folder / 'figures'} ({len(figures)} PNG files)")
        (folder / "report.html").write_text(page(content([Run(folder)])), "utf-8")
        console.print(f"  report     {folder / 'report.html'}")
    return outcome.status or int(not outcome.attempts)
