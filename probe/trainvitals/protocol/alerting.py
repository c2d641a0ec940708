"""Users' own rules, and silences."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from trainvitals.protocol.catalogue.kinds import KINDS
from trainvitals.protocol.catalogue.signals import TENSOR_SIGNALS
from trainvitals.protocol.catalogue.tables import FIGURES_OF_A_TENSOR, TABLES
from trainvitals.protocol.spelling import plain_key, suggestion

LAST_STEP = 1 << 52
ALL_KINDS = "all"
# Besides `steps` and the signals of `tensors`.
RULE_TABLES = (
    *("stacks", "cycles", "groups", "experts", "collapse", "direction", "attention", "spectrum", "scalars"),
)
_Step = Annotated[int, Meta(ge=0, le=LAST_STEP)]


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    # The incident's kind.
    name: Annotated[str, Meta(pattern=r"\A[a-z0-9_.]{1,64}\Z")]
    signal: Annotated[str, Meta(max_length=64)]
    statistic: Annotated[str, Meta(max_length=256)]
    glob: Annotated[str, Meta(max_length=256)] = "*"
    above: float | None = None
    below: float | None = None
    # To the baseline. One under 1 is a fall.
    ratio: Annotated[float, Meta(gt=0)] | None = None
    severity: Literal["warning", "critical"] = "warning"
    in_a_row: Annotated[int, Meta(ge=1, le=LAST_STEP)] = 1


class Silence(NamedTuple):
    kind: Annotated[str, Meta(max_length=64)]
    first_step: _Step = 0
    last_step: _Step = LAST_STEP


def typed_rule(item: Any) -> dict[str, Any]:
    """Evens out the spelling of a table in the settings."""
    if not isinstance(item, dict):
        raise ValueError("a rule is a [[rules]] table in the settings file")
    table = {plain_key(key): value for key, value in item.items()}
    words = ["name", "signal", "severity"]
    # A column of `steps` may be one that the script logs, under any spelling.
    statistic = plain_key(str(table.get("statistic")))
    words += ["statistic"] * (plain_key(str(table.get("signal"))) != "steps" or statistic in TABLES["steps"])
    return table | {key: re.sub(r"\s+", "_", plain_key(str(table[key]))) for key in words if key in table}


def checked_rules(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    names = [rule.name for rule in rules]
    for rule in rules:
        limits = [limit for limit in (rule.above, rule.below, rule.ratio) if limit is not None]
        if not limits or any(map(math.isnan, limits)) or rule.ratio == 1:
            raise ValueError(f"rule {rule.name} needs `above`, `below`, or a `ratio` other than 1")
        if rule.name in (*KINDS, ALL_KINDS) or names.count(rule.name) > 1:
            raise ValueError(f"the name {rule.name} is taken")
        signals = ("steps", *TENSOR_SIGNALS, *RULE_TABLES)
        if rule.signal not in signals:
            raise ValueError(
                f"rule {rule.name} cannot read {rule.signal!r}{suggestion(rule.signal, signals)}"
            )
        columns = TABLES[rule.signal] if rule.signal in RULE_TABLES else FIGURES_OF_A_TENSOR
        figures = [name for name, column in columns.items() if column.kind in ("int", "float", "floats")]
        if rule.signal != "steps" and rule.statistic not in figures:
            raise ValueError(f"{rule.signal} has no {rule.statistic!r}{suggestion(rule.statistic, figures)}")
    return rules


def typed_silence(item: Any) -> list[Any]:
    parts = re.fullmatch(r"([^:]+)(?::(\d*)(-?)(\d*))?", str(item))
    if parts is None:
        raise ValueError("expected KIND or KIND:FIRST-LAST, such as loss_spike:1000-1200")
    kind, first, dash, last = parts.groups("")
    steps = int(first or 0), int(last or (first if first and not dash else LAST_STEP))
    if steps[0] > steps[1]:
        raise ValueError("the last step is before the first")
    return [plain_key(kind), *steps]


def check_silences(silences: tuple[Silence, ...], rules: tuple[Rule, ...]) -> None:
    kinds = (ALL_KINDS, *KINDS, *(rule.name for rule in rules))
    for silence in silences:
        if silence.kind not in kinds:
            raise ValueError(
                f"no kind of incident is called {silence.kind!r}{suggestion(silence.kind, kinds)}"
            )
