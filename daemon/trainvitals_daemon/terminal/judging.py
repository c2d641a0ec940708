"""Prints what `compare` and `verify` found."""

from rich.box import SIMPLE_HEAD
from rich.table import Table
from rich.text import Text

from trainvitals_daemon.analysis.wording import figure
from trainvitals_daemon.judging.compare import Comparison
from trainvitals_daemon.judging.verify import Verification
from trainvitals_daemon.judging.wording import LEVELS, facts
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.terminal.analysis import facts_table
from trainvitals_daemon.terminal.console import STYLES, wide_console
from trainvitals_daemon.text import printable

_AUDIT_COLUMNS = ("phase", "operator", "verdict", "calls", "failed", "skipped")


def print_comparison(comparison: Comparison) -> None:
    console, style = wide_console(), STYLES[LEVELS[comparison.verdict]]
    console.print(
        printable(f"{comparison.verdict.upper()}: {comparison.message}"), style=style, soft_wrap=True
    )
    console.print(facts_table([(label, printable(text)) for label, text in facts(comparison)]))


def print_verification(verification: Verification) -> None:
    console = wide_console()
    if verification.operators:
        table = Table(*_AUDIT_COLUMNS, "", box=SIMPLE_HEAD)
        for row in sorted(verification.operators, key=lambda it: (it["phase"] != "forward", it["operator"])):
            cells = (row[name] for name in _AUDIT_COLUMNS)
            texts = (Text(printable(str(cell))) for cell in (*cells, _remark(row)))
            table.add_row(*texts, style=STYLES["critical"] if row["failed"] else None)
        console.print(table)
    for check in verification.checks:
        line = printable(f"{check.outcome.upper():8}{check.name}: {check.message}")
        console.print(line, style=STYLES[LEVELS[check.outcome]], soft_wrap=True)


def _remark(row: Row) -> str:
    worst = row["worst"]
    if not row["failed"] or worst is None:
        return row["reason"] or ""
    errors = (
        f"{name} error {figure(worst[f'max_{name}_error'])} at {worst[f'max_{name}_index']}"
        for name in ("abs", "rel")
    )
    where = f"step {worst['step']}, rank {worst['rank']}" + (f", {worst['block']}" if worst["block"] else "")
    result = f"{worst['input_dtypes']} to {worst['dtype']}{worst['shape']}"
    return f"{where}: {result}, {', '.join(errors)}, balance {worst['error_balance']:+.2f}"
