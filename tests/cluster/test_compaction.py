"""However ranks are spread over nodes, and however deep the tree, the root gets what one daemon would."""

import functools
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.expect import assert_row, describe
from tests.support.ranks import identity
from trainvitals.protocol import frames, summary
from trainvitals.protocol.frames import Entry, Place, StepFrame, Vector
from trainvitals_daemon.fanin.messages import decode_cargo
from trainvitals_daemon.fanin.parcels import Packer
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.partial import RankFrame
from trainvitals_daemon.merge.step import resolve


class Job:
    def __init__(self, shards, replicas, peers=1, seed=0):
        generator = np.random.default_rng(seed)
        self.shards, self.peers, self.world = shards, peers, shards * replicas * peers
        self.weights = {"sharded": generator.normal(size=23), "whole": generator.normal(size=5)}
        self.outputs = generator.normal(size=(self.world // peers, 4))
        self.counts = generator.integers(9, size=(self.world // peers, 3))

    def frame(self, rank, index, drift=0.0):
        data, shard = rank // self.peers, rank // self.peers % self.shards
        pooled = {"shard": data, "shards": 0, "maybe_split": self.peers > 1}
        entries = [
            Entry("experts", "block", 0, **pooled),
            Entry("activation", "block", 0, **pooled),
            Entry("grad", "sharded", shard=shard, shards=self.shards),
            Entry("grad", "whole"),
        ]
        pieces = [
            self.outputs[data],
            np.array_split(self.weights["sharded"], self.shards)[shard],
            self.weights["whole"] + drift,
        ]
        records = frames.pack_floats(np.array(list(map(summary.of_values, pieces))))
        frame = StepFrame(f"{rank:016x}", 1, 7, 0.0, True, frames.pack_entry_ids([1, 2, 3]), records)
        frame.signals = ["grad", "activation", "experts"]
        frame.vectors = [Vector(0, frames.pack_floats(np.array([0.0, 0, *self.counts[data]])))]
        place = Place(data, self.world // self.peers)
        return RankFrame(frame, identity(rank, self.world), place, index.register(entries, place))

    def parcel(self, ranks, drifting=()):
        index = TensorIndex()
        return frames.encode(
            Packer(index).pack([self.frame(it, index, float(it in drifting)) for it in ranks])
        )


def united(parcels, index):
    return functools.reduce(operator.or_, (Packer(index).unpack(decode_cargo(it)) for it in parcels))


def forwarded(parcels):
    index = TensorIndex()
    return frames.encode(Packer(index).pack(list(united(parcels, index).frames.values())))


def at_the_root(parcels):
    index = TensorIndex()
    merged = resolve(united(parcels, index), index, ())
    figures, tensors = summary.statistics(merged.tensors.records), merged.tensors
    rows = {
        index.name(tensor): {name: column[at] for name, column in figures.items()} | {"token_norm": None}
        for at, tensor in enumerate(tensors.ids)
        if tensors.known[at]
    }
    return merged, rows


@given(shards=st.integers(1, 7), replicas=st.integers(1, 3), peers=st.integers(1, 2), data=st.data())
def test_any_placement_gives_the_whole_or_nothing(shards, replicas, peers, data):
    job = Job(shards, replicas, peers)
    per_node = data.draw(st.integers(1, 8))
    order = data.draw(st.just(range(job.world)) | st.permutations(range(job.world)))
    nodes = [order[start : start + per_node] for start in range(0, job.world, per_node)]
    nodes = nodes[data.draw(st.integers(0, min(len(nodes) - 1, 1))) :]
    parcels, middle = list(map(job.parcel, nodes)), data.draw(st.integers(0, len(nodes)))
    # Some go through a daemon in between, one comes twice, and one comes first without a late rank.
    arrivals = [
        job.parcel(nodes[-1][:1]),
        *([forwarded(parcels[:middle])] if middle else []),
        *parcels[middle:],
        parcels[0],
    ]
    merged, rows = at_the_root(arrivals)

    heard = {rank for node in nodes for rank in node}
    expected = {"whole": job.weights["whole"]}
    if len({rank // peers % shards for rank in heard}) == shards:
        expected["sharded"] = job.weights["sharded"]
        assert merged.row["grad_norm"] == pytest.approx(
            np.linalg.norm(np.concatenate([*job.weights.values()]))
        )
    is_whole = len(heard) == job.world
    expected |= {"block": job.outputs} if is_whole else {}
    assert set(rows) == set(expected)
    for name, values in expected.items():
        assert_row(rows[name], describe(torch.tensor(values)), 1e-12, name)
    assert merged.row["missing_ranks"] == sorted(set(range(job.world)) - heard)
    assert merged.table("experts")[0]["counts"] == (job.counts.sum(0).tolist() if is_whole else None)


@pytest.mark.parametrize("drifting", [[1], [4, 5, 6, 7]], ids=["within a node", "between nodes"])
def test_replicas_that_disagree_still_do_at_the_root(drifting):
    job = Job(shards=2, replicas=4)
    merged, rows = at_the_root([job.parcel(range(4), drifting), job.parcel(range(4, 8), drifting)])
    assert (set(rows), merged.row["grad_norm"]) == ({"sharded", "block"}, None)


def test_vectors_that_disagree_within_a_node_are_not_whole_at_the_root():
    def parcel(values):
        index, entries = TensorIndex(), [Entry("scalars", "gate")]
        items = [
            RankFrame(
                StepFrame(
                    f"{rank:016x}", 1, 7, 0.0, True, vectors=[Vector(0, frames.pack_floats(np.array([it])))]
                ),
                identity(rank, 6),
                Place(),
                index.register(entries, Place()),
            )
            for rank, it in values.items()
        ]
        return frames.encode(Packer(index).pack(items))

    for second, known in ((2.0, [2.0]), (9.0, None)):
        parcels = [parcel({0: 2.0, 1: 2.0}), parcel({2: 2.0, 3: second}), parcel({4: 2.0, 5: 2.0})]
        for arrivals in (parcels, [forwarded(parcels[:2]), parcels[2]]):
            assert at_the_root(arrivals)[0].table("scalars")[0]["values"] == known


def test_a_node_sends_one_record_for_its_eight_shards():
    parcel = decode_cargo(Job(shards=16, replicas=1).parcel(range(8, 16)))
    (carrier,) = (it.frame for member in parcel.members for it in member.frames if it.is_carrier)
    assert (len(frames.entry_ids(carrier.entries)), len(carrier.vectors)) == (2, 1)
