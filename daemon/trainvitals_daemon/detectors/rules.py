"""A user's own rule: a threshold, or a ratio to a baseline, on any figure."""

import math
from dataclasses import dataclass, field

import numpy as np

from trainvitals.protocol.alerting import RULE_TABLES, Rule
from trainvitals.protocol.selection import matches
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict
from trainvitals_daemon.detectors.levels import Levels, worst
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep

_BASELINE_READINGS = 10
# A name, a cycle and a rank, and whatever else tells a row from the others.
_Key = tuple[str | None, int | None, int | None, object]


@dataclass
class UserRule:
    rule: Rule
    levels: Levels = field(default_factory=Levels)
    # By name.
    matched: dict[str, bool] = field(default_factory=dict)
    follows = ()

    @property
    def kind(self) -> str:
        return self.rule.name

    @np.errstate(all="ignore")
    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        rule = self.rule
        readings = self._read(merged) if self.levels.is_new(merged.step) else {}
        if not readings:
            return UNSEEN
        slots, values = self.levels.slots(readings), np.array(list(readings.values()), dtype=float)
        ratios = np.abs(values) / self.levels.usual(slots, _BASELINE_READINGS)
        broken: dict[str, np.ndarray] = {}
        if rule.above is not None:
            # NaN is below no limit.
            broken[f"above {rule.above:g}"] = ~(values <= rule.above)
        if rule.below is not None:
            broken[f"below {rule.below:g}"] = values < rule.below
        if rule.ratio is not None:
            broken["{ratio:.3g}x the usual"] = (
                ratios >= rule.ratio if rule.ratio > 1 else ratios <= rule.ratio
            )
        streaks, since = self.levels.record(merged.step, slots, values, np.any(list(broken.values()), axis=0))
        is_fall = rule.above is None and (rule.ratio or 0) < 1
        if (at := worst(streaks, -values if is_fall else values, rule.in_a_row)) is None:
            return None
        name, cycle, rank, _ = list(readings)[at]
        how = next(text for text, mask in broken.items() if mask[at]).format(ratio=ratios[at])
        what = rule.statistic if name is None else f"{rule.signal} {rule.statistic} of {name}"
        message = f"{what} is {values[at]:.4g}, {how}"
        return Finding(rule.severity, message, Culprit(name, rank, cycle=cycle), int(since[at]))

    def _read(self, merged: MergedStep) -> dict[_Key, float]:
        rule = self.rule
        if rule.signal == "steps":
            return dict(_numbers((None, None, None, None), merged.row.get(rule.statistic)))
        if rule.signal in RULE_TABLES:
            return {
                key: value
                for row in merged.table(rule.signal)
                if self._matches(_name(row))
                for key, value in _numbers(
                    (_name(row), row.get("cycle"), None, row.get("part")), row[rule.statistic]
                )
            }
        if merged.tensors is None:
            return {}
        tensors, keys = merged.tensors, merged.tensors.index.keys
        rows = np.flatnonzero(tensors.index.is_signal(tensors.ids, rule.signal) & tensors.known)
        values = tensors.statistics(rows)[rule.statistic].tolist()
        return {
            (name, None if keys[tensor].cycle < 0 else keys[tensor].cycle, keys[tensor].rank, None): value
            for tensor, value in zip(tensors.ids[rows].tolist(), values, strict=True)
            if not math.isnan(value) and self._matches(name := tensors.index.name(tensor))
        }

    def _matches(self, name: str) -> bool:
        if name not in self.matched:
            self.matched[name] = matches(name, [self.rule.glob])
        return self.matched[name]


def _name(row: Row) -> str:
    return str(row.get("name") or row["stack"])


def _numbers(key: _Key, value: object) -> list[tuple[_Key, float]]:
    """Each element of a vector is followed on its own."""
    items = value if isinstance(value, list) else [value]
    return [
        ((*key[:3], (key[3], at)), float(it)) for at, it in enumerate(items) if isinstance(it, int | float)
    ]
