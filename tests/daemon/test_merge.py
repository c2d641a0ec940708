"""The algebra of partial steps."""

import functools
import operator
import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.expect import assert_row, describe
from tests.support.ranks import identity
from trainvitals.protocol import frames, summary
from trainvitals.protocol.frames import Entry, Place, StepFrame
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.partial import PartialStep, RankFrame
from trainvitals_daemon.merge.step import resolve


@given(
    shards=st.integers(1, 4),
    replicas=st.integers(1, 3),
    size=st.integers(1, 9),
    seed=st.integers(0, 999),
    data=st.data(),
)
def test_any_ranks_in_any_order_give_the_whole_or_nothing(shards, replicas, size, seed, data):
    world_size, index = shards * replicas, TensorIndex()
    gradient = np.random.default_rng(seed).normal(size=size)
    outputs = np.random.default_rng(seed + 1).normal(size=(world_size, 3))
    partials = {}
    for rank in range(world_size):
        entries = [
            Entry("grad", "w", shard=rank % shards, shards=shards),
            Entry("activation", "block", 0, shard=rank, shards=0),
        ]
        pieces = [np.array_split(gradient, shards)[rank % shards], outputs[rank]]
        records = frames.pack_floats(np.array(list(map(summary.of_values, pieces))))
        frame = StepFrame(
            f"{rank:016x}", 1, 7, 0.0, True, frames.pack_entry_ids([0, 1]), records, ["grad", "activation"]
        )
        partials[rank] = PartialStep.of(
            [RankFrame(frame, identity(rank, world_size), Place(), index.register(entries, Place()))]
        )
    heard = data.draw(
        st.sets(st.sampled_from(range(world_size)), min_size=1) | st.just(set(range(world_size)))
    )
    arrivals = [partials[rank] for rank in [*heard, *heard]]
    random.Random(seed).shuffle(arrivals)
    halves = [functools.reduce(operator.or_, arrivals[start::2]) for start in (0, 1)]
    merged = resolve(halves[0] | halves[1], index, heard)

    has_all_shards = len({rank % shards for rank in heard}) == shards
    assert merged.row["missing_ranks"] == sorted(set(range(world_size)) - heard)
    assert (merged.row["grad_norm"] is not None) == has_all_shards
    for signal, values, whole in (
        ("grad", gradient, has_all_shards),
        ("activation", outputs, len(heard) == world_size),
    ):
        tensors = merged.tensors.of_signal(signal)
        assert tensors.known.tolist() == [whole]
        if whole:
            row = {name: column[0] for name, column in summary.statistics(tensors.records).items()}
            assert_row(row | {"token_norm": None}, describe(torch.tensor(values)), 1e-12)
