"""Puts the page together. It holds its styles, scripts and data, and asks for nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from trainvitals_daemon.analysis import wording
from trainvitals_daemon.analysis.summary import analyse
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.charts.model import colours
from trainvitals_daemon.charts.survey import Survey
from trainvitals_daemon.judging.compare import Comparison
from trainvitals_daemon.judging.wording import LEVELS, facts
from trainvitals_daemon.page.payload import TENSOR_CELLS, payload

_SCRIPTS = ("charts.js", "tensors.js", "page.js")


def content(runs: Sequence[Run]) -> dict[str, Any]:
    """All that changes while a run goes on: the summary as HTML, and the charts' data."""
    surveys = [Survey(run, TENSOR_CELLS // len(runs)) for run in runs]
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in runs]
    analyses = [analyse(survey.run, survey.steps) for survey in surveys]
    palette = colours(len(runs))
    summary = render("summary.html", runs=list(zip(names, analyses, palette, strict=True)), wording=wording)
    return payload(surveys, names) | {"summary": summary, "runColours": palette}


def page(data: dict[str, Any], live: bool = False) -> str:
    """Of `content`. A live page asks the server that it came from for newer content."""
    charts = {key: value for key, value in data.items() if key != "summary"} | {"live": live}
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in _scripts())
    return render(
        "report.html",
        title=", ".join(run["name"] for run in data["runs"]),
        summary=data["summary"],
        # Nothing in it may end the script element that holds it.
        data=msgspec.json.encode(charts).decode().replace("<", "\\u003c"),
        scripts=_scripts(),
        hashes=list(hashes),
        live=live,
    )


def comparison_page(runs: Sequence[Run], comparison: Comparison) -> str:
    data = content(runs)
    words = {"level": LEVELS[comparison.verdict], "facts": facts(comparison), "run": data["runs"][0]["name"]}
    return page(
        data | {"summary": render("comparison.html", comparison=comparison, **words) + data["summary"]}
    )


def save(html: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, "utf-8", errors="replace")


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, "assets")
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )


@cache
def _scripts() -> tuple[str, str]:
    library = resources.files("plotly") / "package_data" / "plotly.min.js"
    own = (resources.files(__package__) / "assets" / name for name in _SCRIPTS)
    return library.read_text("utf-8"), "\n".join(path.read_text("utf-8") for path in own)
