"""`trainvitals deploy-files`."""

import json
import re
from pathlib import Path
from typing import Any

from trainvitals_daemon.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel has them in the package, and a checkout at its top.
_HOME = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]
_SHIPPED = (
    "deploy/*/**/*",
    "grafana/dashboards/*.json",
    "grafana/provisioning/**/*",
    "docs/*.md",
    "docs/images/*",
)
# What work in a checkout leaves among them.
_STRAYS = {"keys", "__pycache__", ".env"}
_RUNBOOK_LINK = b'runbook_url: "docs/'


def dashboards() -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in sorted(_HOME.glob("grafana/dashboards/*.json"))]


def write_files(folder: Path, docs_url: str = "", overwrite: bool = False) -> list[Path]:
    """Writes nothing if a file there has other contents, unless it may overwrite."""
    if docs_url and not re.fullmatch(r"https?://[\w.:/~%+@\[\]-]+", docs_url, re.ASCII):
        raise UserError("--docs-url takes the http:// or https:// address of a folder, without a query")
    link = f'runbook_url: "{docs_url.rstrip("/")}/'.encode() if docs_url else _RUNBOOK_LINK
    names = sorted(
        path.relative_to(_HOME) for glob in _SHIPPED for path in _HOME.glob(glob) if path.is_file()
    )
    contents = {
        folder / name: (_HOME / name).read_bytes().replace(_RUNBOOK_LINK, link)
        for name in names
        if _STRAYS.isdisjoint(name.parts)
    }
    changed = [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]
    if changed and not overwrite:
        others = f" and {len(changed) - 1} more" if changed[1:] else ""
        raise UserError(f"{changed[0]}{others} would be overwritten; choose another folder or give --force")
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return list(contents)
