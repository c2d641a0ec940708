"""Prints docs/reference.md from the settings and the catalogue. `make docs` saves it."""

import msgspec

from trainvitals.protocol.catalogue import METRICS, SIGNALS, TABLES
from trainvitals.protocol.settings import Settings

DEFAULTS = {
    "endpoint": "`/run/trainvitals/daemon.sock` if usable, else `/dev/shm/trainvitals-UID/daemon.sock`",
    "run": "from the launcher",
    "signals": "see below",
    "histograms": "`adam_update:-1:1:30, adam_ratio:-1:1:30`",
}
SHARED = ("attempt", "partial", "revision")
ABOUT = {
    "steps": "A row per step. Each logged name is a further column, or `logged/NAME` if the name is taken.",
    "tensors": "A row per tensor on every `interval`-th step and around an incident. Shards are merged, "
    "replicas count once, and activations are pooled over micro-batches and data-parallel ranks. "
    "A tensor that lacks a shard has an empty row.",
    "partial_tensors": "The columns of `tensors`, over the ranks heard, for each row empty there.",
    "grad_local": "The columns of `tensors`, and `rank`.",
    "micro_batches": "The columns of `tensors`, and `micro_batch`: activations per forward, if asked for.",
    "stacks": "A row per stack, part and cycle, and one that pools the cycles.",
    "cycles": "A row per part that runs more than once in a forward, and one per stack and kind of part.",
    "groups": "A row per block, per part of it, and per glob in the setting `groups`.",
    "experts": "On every step, a row per router and cycle, and one that pools the cycles.",
    "collapse": "A row per part and cycle, averaged over ranks. The pooled row is the mean over cycles too.",
    "scalars": "A row per tiny learnable parameter.",
    "direction": "A row per parameter that has a momentum.",
    "histograms": "A row per tensor and histogram.",
    "attention": "A row per attention module and cycle, and one that pools the cycles.",
    "spectrum": "A row per matrix that a rank holds whole.",
    "collectives": "A row per call and rank.",
    "evidence": "A row per parameter and stage. A missing shard or unequal replicas leave no figures.",
    "inputs": "A row per step that has evidence.",
    "audit": "A row per rank, phase and operator.",
    "audit_details": "The worst results of each row of `audit`.",
    "ranks": "A row per rank, on the same steps as `tensors`.",
    "alerts": "A row per incident.",
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def sections():
    yield "# Reference\n\n<!-- Written by `make docs` from settings.py and catalogue.py. -->"
    yield (
        "## Settings\n\nOne TOML file (`--config` or `TRAINVITALS_CONFIG`), overridden by variables "
        "(`interval` is `TRAINVITALS_INTERVAL`), overridden by flags. A bad setting stops a command with one "
        "line. In a trainer it gives that line once and turns the probe off."
    )
    fields = msgspec.structs.fields(Settings)
    defaults = [
        DEFAULTS.get(field.name) or f"`{msgspec.json.encode(field.default).decode()}`" for field in fields
    ]
    rows = [
        (f"`{field.name}`", default, field.type.__metadata__[0].description)
        for field, default in zip(fields, defaults, strict=True)
    ]
    yield table(("Key", "Default", "Meaning"), rows)
    yield "## Signals"
    rows = [
        (f"`{name}`", item.help, item.when, "on" if item.default else "off") for name, item in SIGNALS.items()
    ]
    yield table(("Signal", "Of what", "When", "Default"), rows)
    yield "## Tables\n\nWhat could not be seen is empty, never 0. These columns mean the same everywhere:"
    yield table(("Column", "Meaning"), [(f"`{key}`", TABLES["experts"][key].help) for key in SHARED])
    for name, columns in TABLES.items():
        yield f"### `{name}`\n\n{ABOUT[name]}"
        own = {key: column for key, column in columns.items() if key not in SHARED}
        if name not in ("partial_tensors", "grad_local", "micro_batches"):
            yield table(("Column", "Meaning"), [(f"`{key}`", column.help) for key, column in own.items()])
    yield (
        "## Metrics\n\nEach that has `run` also has `scope`: `node` on a daemon with `upstream`, whose "
        "figures are partial, and otherwise `job`. An unknown value has no series. A finished run's series "
        "go after 2 minutes. "
        "Series per layer or tensor are [limited](grafana.md#the-limit-on-series). A label that does not "
        "apply, as `cycle` on a pooled row, is empty."
    )
    rows = [
        (f"`trainvitals_{name}{'_total' * (item.kind == 'counter')}`", ", ".join(item.labels), item.help)
        for name, item in METRICS.items()
    ]
    yield table(("Metric", "Labels", "Meaning"), rows)


if __name__ == "__main__":
    print(*sections(), sep="\n\n")
