"""The `audit` and `audit_details` tables."""

from collections.abc import Iterator, Sequence

import msgspec

from trainvitals.protocol.proofs import Audited, audit_verdict
from trainvitals_daemon.merge.scalars import RankStep, Row
from trainvitals_daemon.text import printable


def summary_rows(ranks: Sequence[RankStep]) -> Iterator[Row]:
    for labels, it in _operators(ranks):
        counts = {"calls": it.calls, "failed": it.failed, "skipped": it.skipped}
        yield labels | {"verdict": audit_verdict(**counts), **counts, "reason": printable(it.reason) or None}


def detail_rows(ranks: Sequence[RankStep]) -> Iterator[Row]:
    for labels, audited in _operators(ranks):
        for place, it in enumerate(audited.worst):
            texts = {"block": it.block, "dtype": it.dtype, "input_dtypes": " ".join(it.input_dtypes)}
            shown = {name: printable(text) or None for name, text in texts.items()}
            yield labels | {"place": place} | msgspec.structs.asdict(it) | shown


def _operators(ranks: Sequence[RankStep]) -> Iterator[tuple[Row, Audited]]:
    for rank in ranks:
        for audited in (audited for testimony in rank.testimonies for audited in testimony.audited):
            yield (
                {"rank": rank.number, "phase": audited.phase, "operator": printable(audited.operator)},
                audited,
            )
