"""The root under simulated nodes: 8 ranks each, 1,000 tensors a rank, one step a second.

A node's parcel is made once by the node daemon's own code, and then sent over TCP with CURVE for each step.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import zmq

from benchmarks.daemon import cpu_seconds
from tests.support.processes import DaemonProcess, eventually, free_port, trainvitals
from tests.support.ranks import identity
from trainvitals.protocol import frames, keys, summary
from trainvitals.protocol.frames import Entry, Phases, Place, Position, StepFrame
from trainvitals.protocol.ring import Activity
from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.fanin.messages import Beat, Delivery, Roll, Sighting
from trainvitals_daemon.fanin.parcels import Packer
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.partial import RankFrame

PER_NODE, LAYERS, GRADIENTS, INTERVAL = 8, 32, 936, 10


def entries_of(rank, shards):
    """64 of the 1,000 tensors are activations and their gradients, which each rank keeps to itself."""

    def place(layer):
        return {"layer": f"layers.{layer}", "position": Position("layers", layer)}

    sharding = {"shard": rank % shards, "shards": shards}
    pooled = [
        Entry(signal, f"layers.{layer}", 0, shard=rank, shards=0, **place(layer))
        for signal in ("activation", "activation_grad")
        for layer in range(LAYERS)
    ]
    return pooled + [
        Entry("grad", f"layers.{at % LAYERS}.w{at}", **sharding, **place(at % LAYERS))
        for at in range(GRADIENTS)
    ]


class Node:
    def __init__(self, number, world, shards, context, address, key_folder, joined):
        self.id, self.sent, index, items = os.urandom(8).hex(), 0, TensorIndex(), []
        record = summary.of_values(np.random.default_rng(0).normal(size=64))
        for rank in range(number * PER_NODE, (number + 1) * PER_NODE):
            entries, place = entries_of(rank, shards), Place(rank, world, device="cuda")
            frame = StepFrame(
                f"{rank:016x}", 1, 1, time.time(), True, frames.pack_entry_ids(np.arange(len(entries)))
            )
            frame.records, frame.signals = (
                frames.pack_floats(np.tile(record, len(entries))),
                ["grad", "activation", "activation_grad"],
            )
            frame.loss, frame.tokens, frame.seconds, frame.skipped = 2.0, 8192.0, 1.0, False
            frame.phases, frame.batch_fingerprint = Phases(0.1, 0.3, 0.4, 0.1, 0.1), rank
            frame.rates, frame.clips = [frames.Rate(0, 1, 1e-4)], [frames.Clip(1.0, 0.5)]
            who = identity(
                rank, world, local_world_size=PER_NODE, interval=INTERVAL, joined=joined, started=joined - 9
            )
            items.append(RankFrame(frame, who, place, index.register(entries, place)))
        self.parcel = Packer(index).pack(items)
        self.socket = context.socket(zmq.DEALER)
        keys.secure_client(self.socket, address, key_folder)
        self.socket.connect(address)

    def step(self, step):
        self.parcel.step = step
        for carried in (carried for member in self.parcel.members for carried in member.frames):
            carried.frame.step = carried.frame.sequence = step
        cargo = frames.encode(self.parcel)
        self.socket.send(frames.encode(Delivery(self.id, time.time(), step, step - 1, msgspec.Raw(cargo))))
        self.sent = len(cargo)

    def beat(self, step):
        ranks = (member.identity.rank for member in self.parcel.members)
        sightings = [Sighting(f"{rank:016x}", Presence(rank, Activity(step, "forward"))) for rank in ranks]
        self.socket.send(frames.encode(Beat(self.id, time.time(), [Roll(sightings, time.time())])))
        while self.socket.poll(0):
            self.socket.recv()


def measure(count, sharded_over, seconds):
    """The root's share of a core, its peak megabytes, and the bytes of a node's step."""
    with tempfile.TemporaryDirectory(prefix="tv") as name, zmq.Context() as context:
        context.linger, address, world = 0, f"tcp://127.0.0.1:{free_port()}", count * PER_NODE
        trainvitals("keygen", f"{name}/keys")
        root = DaemonProcess(Path(name), flags=["--listen", address, "--keys", f"{name}/keys"])
        link, joined = (context, address, f"{name}/keys"), time.time()
        nodes = [Node(number, world, sharded_over or world, *link, joined) for number in range(count)]
        try:
            started, warm_up = time.monotonic(), INTERVAL
            for tick in range(2 * (warm_up + seconds)):
                time.sleep(max(started + tick / 2 - time.monotonic(), 0))
                if tick == 2 * warm_up:
                    since, used = time.monotonic(), cpu_seconds(root)
                for node in nodes:
                    node.beat(tick // 2 + 1) if tick % 2 else (
                        node.step(tick // 2 + 1),
                        node.beat(tick // 2 + 1),
                    )
            time.sleep(0.5)
            share = (cpu_seconds(root) - used) / (time.monotonic() - since)
            eventually(lambda: root.metric("step") == warm_up + seconds)
            status = Path(f"/proc/{root.process.pid}/status").read_text()
            assert not any(row["missing_ranks"] for row in root.run("job").rows("steps"))
            assert root.metric("grad_norm") and not any(root.status().rejected.values())  # noqa: PT018
        finally:
            root.kill()
            for node in nodes:
                node.socket.close()
    return share, int(status.split("VmHWM:")[1].split()[0]) / 1024, nodes[0].sent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[16, 32, 64, 128])
    parser.add_argument("--seconds", type=int, default=20)
    options = parser.parse_args()
    print(f"\nthe root, {PER_NODE} ranks a node x {2 * LAYERS + GRADIENTS} tensors, 1 step/s")
    for count, sharded_over in [*((count, None) for count in options.nodes), (options.nodes[-1], PER_NODE)]:
        share, peak, size = measure(count, sharded_over, options.seconds)
        layout = "a replica on each node" if sharded_over else "sharded over all"
        print(
            f"  {count:4} nodes, {layout}: {share:.1%} of a core, {peak:.0f} MB, {size / 1e3:.0f} kB each",
            flush=True,
        )


if __name__ == "__main__":
    main()
