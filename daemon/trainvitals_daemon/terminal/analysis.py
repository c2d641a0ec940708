"""Prints an analysis."""

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from trainvitals_daemon.analysis import wording
from trainvitals_daemon.analysis.summary import Analysis
from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.terminal.console import STYLES, wide_console
from trainvitals_daemon.text import printable

_MOST_INCIDENTS = 20


def print_analysis(analysis: Analysis) -> None:
    console, verdict = wide_console(), analysis.verdict
    console.print(f"{printable(analysis.run)}: {wording.extent(analysis)}", style="bold")
    console.print(printable(f"{verdict.level.upper()}: {verdict.message}"), style=STYLES[verdict.level])
    for advice in analysis.advice:
        console.print(printable(f"Advice: {advice}"))
    if analysis.incidents:
        console.print("\nIncidents, the earliest first", style="bold")
    for incident in analysis.incidents[:_MOST_INCIDENTS]:
        console.print(Padding.indent(Text(printable(describe(incident)), STYLES[incident["severity"]]), 2))
        console.print(Padding.indent(facts_table(wording.diagnosis(incident)), 4))
    if (others := len(analysis.incidents) - _MOST_INCIDENTS) > 0:
        console.print(f"  and {others:,} more; --json lists them all")
    for title, facts in wording.sections(analysis).items():
        console.print(f"\n{title}", style="bold")
        console.print(Padding.indent(facts_table(facts), 2))


def facts_table(facts: list[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", overflow="fold")
    table.add_column(overflow="fold")
    for label, text in facts:
        table.add_row(Text(label), Text(text))
    return table
