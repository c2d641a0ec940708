"""Compares the `evidence` and `inputs` tables of two runs."""

import math
from collections.abc import Iterator

import numpy as np

from trainvitals.protocol.proofs import MAX_KEPT_VALUES
from trainvitals.protocol.summary import Floats, Mask
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.judging.departures import INPUTS, Departure, Findings, against
from trainvitals_daemon.judging.figures import paired
from trainvitals_daemon.judging.tolerance import ONLY_ROUNDING, Tolerance
from trainvitals_daemon.merge.scalars import Row

# By step, name and stage.
_Records = dict[tuple[int, str, str], Row]
_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def compare_inputs(a: Run, b: Run, findings: Findings) -> None:
    both = paired(*(run.frame("inputs").drop_nulls("identity") for run in (a, b))).sort("step")
    findings.compared[INPUTS] += len(both)
    for row in both.filter(both["identity"] != both["identity_b"]).head(1).to_dicts():
        counts = row["samples"], row["samples_b"]
        detail = "the samples differ" if counts[0] == counts[1] else against("samples:", *counts)
        findings.departures.append(Departure(row["step"], INPUTS, None, detail))


class EvidenceJudge:
    """Is given the runs a stretch of steps at a time, in order."""

    def __init__(self, tolerance: Tolerance, findings: Findings) -> None:
        self._tolerance, self._findings = tolerance, findings
        # Elements whose gradient has been mostly rounding. Adam makes a full step of that.
        self._unsteady: dict[str, Mask] = {}

    def compare(self, a: Run, b: Run) -> None:
        ours, theirs = _records(a), _records(b)
        for label, records in (("A", ours), ("B", theirs)):
            self._findings.departures += (
                Departure(
                    step, stage, name, f"replicas differ within {label}, on ranks {row['differing_ranks']}"
                )
                for (step, name, stage), row in records.items()
                if row["replicas_equal"] is False
            )
        shared_steps = {key[0] for key in ours} & {key[0] for key in theirs}
        whole = [{key for key, row in it.items() if row["sha256"]} for it in (ours, theirs)]
        if lone := [
            key for key in (*ours, *theirs) if key[0] in shared_steps and not all(key in it for it in whole)
        ]:
            self._findings.note(
                "Some evidence is whole in only one run, such as {2} of {1}.".format(*lone[0])
            )
        common = sorted((key for key in ours if all(key in it for it in whole)), key=lambda key: key[0])
        sizes = {
            key: max(it[key]["l2"] for it in (ours, theirs)) / math.sqrt(math.prod(ours[key]["shape"]) or 1)
            for key in common
            if key[2].startswith("grad")
        }
        largest = {
            (step, stage): size for (step, _, stage), size in sorted(sizes.items(), key=lambda it: it[1])
        }
        for key in common:
            pair, before = (ours[key], theirs[key]), (key[0], key[1], "master_before")
            if "none" in (row["compare"] for row in pair):
                continue
            if 0 < sizes.get(key, 0) < ONLY_ROUNDING * largest.get((key[0], key[2]), 0) and self._is_loose(
                *pair
            ):
                self._unsteady[key[1]] = np.ones(min(math.prod(pair[0]["shape"]), MAX_KEPT_VALUES), bool)
                continue
            self._findings.compared["evidence"] += 1
            starts = (ours.get(before), theirs.get(before)) if key[2] == "master_after" else (None, None)
            if detail := next(self._differences(*pair, *starts), None):
                self._findings.departures.append(Departure(key[0], key[2], key[1], detail))

    def _differences(self, a: Row, b: Row, a_before: Row | None, b_before: Row | None) -> Iterator[str]:
        if a["shape"] != b["shape"]:
            yield f"its shape is {a['shape']} in A, {b['shape']} in B"
        elif not self._is_loose(a, b):
            yield from self._bits(a, b)
        elif a["finite"] != b["finite"]:
            yield f"it is finite only in {'A' if a['finite'] else 'B'}"
        elif a["values"] is None or b["values"] is None:
            yield from self._figures(a, b)
        else:
            yield from self._elements(a, b, a_before, b_before)

    def _is_loose(self, a: Row, b: Row) -> bool:
        return not self._tolerance.is_exact and "exact" not in (a["compare"], b["compare"])

    def _bits(self, a: Row, b: Row) -> Iterator[str]:
        by = "sha256" if (a["layout"], a["shards"]) == (b["layout"], b["shards"]) else "digest"
        if a[by] is None or b[by] is None:
            self._findings.compared["evidence"] -= 1
            self._findings.note(
                f"The bits of some tensors cannot be compared across layouts, such as {a['name']}."
            )
        elif a[by] != b[by] or a["dtype"] != b["dtype"]:
            yield (
                "its bits differ"
                if a["dtype"] == b["dtype"]
                else f"it is {a['dtype']} in A, {b['dtype']} in B"
            )

    def _figures(self, a: Row, b: Row) -> Iterator[str]:
        norm = max(a["l2"], b["l2"])
        peak = max(abs(row[name] or 0) for row in (a, b) for name in ("min", "max"))
        sizes = {"l2": norm, "sum": norm * math.sqrt(math.prod(a["shape"])), "min": peak, "max": peak}
        for name, size in sizes.items():
            if None not in (a[name], b[name]) and self._tolerance.exceeded(a[name], b[name], size):
                yield against(f"its {name} is", a[name], b[name])

    def _elements(self, a: Row, b: Row, a_before: Row | None, b_before: Row | None) -> Iterator[str]:
        values = np.nan_to_num(np.array([a["values"], b["values"]], float), posinf=0, neginf=0)
        unsteady = self._unsteady.get(a["name"], np.zeros(0, bool))
        if a["stage"].startswith("grad"):
            is_rounding = self._tolerance.exceeded(*values)
            self._unsteady[a["name"]] = (
                is_rounding | unsteady if unsteady.shape == is_rounding.shape else is_rounding
            )
        judged = ~unsteady if unsteady.shape == values[0].shape and "grad" not in a["stage"] else True
        yield from self._distance("it", values * judged, a["shape"])
        if a_before and b_before and all(it["values"] is not None for it in (a_before, b_before)):
            # A change of weight decay is lost in the weight, and plain in its update.
            updates = values - np.nan_to_num(np.array([a_before["values"], b_before["values"]], float))
            rounding = 2 * max(_EPSILONS.get(it["dtype"], 0) for it in (a, b)) * np.linalg.norm(values[0])
            yield from self._distance("its update", updates * judged, a["shape"], float(rounding))

    def _distance(self, what: str, pair: Floats, shape: list[int], slack: float = 0) -> Iterator[str]:
        errors, size = np.abs(pair[0] - pair[1]), np.linalg.norm(pair, axis=1).max()
        distance, each = np.linalg.norm(errors), math.sqrt(len(errors))
        if self._tolerance.exceeded(distance / each, 0, size / each, slack / each):
            at = errors.argmax()
            where = list(map(int, np.unravel_index(at, shape)))
            yield against(
                f"{what} differs by {distance / size:.2g} of its norm; element {where} is", *pair[:, at]
            )


def evidence_of(run: Run) -> Iterator[Row]:
    """Raises UserError if a required glob matched nothing."""
    for row in run.each_row("evidence"):
        if row["error"]:
            raise UserError(f"{run.name}, step {row['step']}: {row['error']}: {row['name']}")
        yield row


def _records(run: Run) -> _Records:
    records = {}
    for row in evidence_of(run):
        if row["values"] is not None:
            row["values"] = np.array(row["values"], float)
        records[row["step"], row["name"], row["stage"]] = row
    return records
