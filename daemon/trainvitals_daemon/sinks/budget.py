"""Fits the series of all runs under one limit, and counts what does not fit."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

# A metric, the values of its labels, and a number.
Sample: TypeAlias = tuple[str, tuple[str, ...], float]


class Ranking(NamedTuple):
    metric: str
    worst_first: list[Sample]
    # Those that are not even listed count too.
    total: int
    # Samples that make sense only as a whole, as the phases of one rank.
    together: int = 1


class Offer(NamedTuple):
    """One run's series, from the most needed to the least."""

    urgency: tuple[bool, ...]
    vital: list[Sample]
    # Incident counts that are 0. Without them, increase() misses the first of a kind.
    zeros: list[Ranking]
    detail: list[Ranking]


def choose(offers: Mapping[str, Offer], room: int) -> tuple[dict[str, list[Sample]], Counter[str]]:
    """At most `room` samples, by run, and how many of each metric are left out."""
    kept: dict[str, list[Sample]] = {}
    left_out: Counter[str] = Counter()
    for run, offer in sorted(offers.items(), key=lambda item: item[1].urgency, reverse=True):
        # One more says how many the run lacks.
        if len(offer.vital) < room:
            kept[run] = list(offer.vital)
            room -= len(offer.vital) + 1
        else:
            left_out.update(metric for metric, _, _ in offer.vital)
            for ranking in (*offer.zeros, *offer.detail):
                left_out[ranking.metric] += ranking.total
    lacking: Counter[str] = Counter()
    zeros = [(run, ranking) for run in kept for ranking in offers[run].zeros]
    detail = [(run, ranking) for run in kept for ranking in offers[run].detail]
    for tier in (zeros, detail):
        # Equal shares, and what a short one does not need goes to the longer ones.
        tier.sort(key=lambda item: len(item[1].worst_first))
        for served, (run, ranking) in enumerate(tier):
            share = room // (len(tier) - served)
            taken = ranking.worst_first[: share - share % ranking.together]
            kept[run] += taken
            room -= len(taken)
            left_out[ranking.metric] += ranking.total - len(taken)
            lacking[run] += ranking.total - len(taken)
    for run, samples in kept.items():
        samples.append(("run_series_left_out", (), lacking[run]))
    return kept, left_out
