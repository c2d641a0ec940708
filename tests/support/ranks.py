"""Synthetic ranks that speak the real protocol, for what a real job cannot be made to do on cue."""

import os
import time

import msgspec
import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.frames import Entry, Greeting, Identity, Place, StepFrame
from trainvitals.transport.link import Link

NAMES = ("layers.0.weight", "layers.1.weight")


def identity(rank=0, world_size=1, **changes):
    now = time.time()
    facts = {
        "launch": "0" * 16,
        "rollbacks": 0,
        "run": "job",
        "named": True,
        "host": "node",
        "pid": 0,
        "uid": os.geteuid(),
        "interval": 1,
    }
    facts |= {"local_world_size": world_size, "started": now - 100, "joined": now, "step_source": "guess"}
    return Identity(rank=rank, world_size=world_size, **facts | changes)


class Rank:
    """Holds one shard of each of two gradients. Each of its shards has the norm that `step` is given."""

    def __init__(self, endpoint, rank=0, world_size=1, ring_bytes=1 << 20, keys="", **changes):
        self.process = os.urandom(8).hex()
        self.identity = identity(rank, world_size, **changes)
        self.place = Place(data_index=rank, data_ranks=world_size)
        self.entries = [Entry("grad", name, shard=rank, shards=world_size, layer=name[:8]) for name in NAMES]
        self.link = Link(endpoint, self.process, ring_bytes, 1024, keys)
        self.sequence, self._clock_ahead = 0, 0

    def shift_clock(self, seconds):
        times = {name: getattr(self.identity, name) + seconds for name in ("started", "joined")}
        self.identity, self._clock_ahead = msgspec.structs.replace(self.identity, **times), seconds

    def greeting(self):
        return Greeting(self.process, self._next(), self.identity, self.place, self.entries)

    def frame(self, step, norms=(3.0, 4.0), **fields):
        records = np.array([summary.of_values(np.array([norm, 0.0])) for norm in norms])
        packed = {
            "entries": frames.pack_entry_ids(list(range(len(norms)))),
            "records": frames.pack_floats(records),
        }
        usual = {
            "final": True,
            "signals": ["grad"],
            "loss": 2.0,
            "skipped": False,
            "seconds": 0.5,
            "tokens": 10.0,
        }
        return StepFrame(
            self.process, self._next(), step, time.time() + self._clock_ahead, **packed | usual | fields
        )

    def step(self, step, norms=(3.0, 4.0), **fields):
        if self.link.needs_greeting():
            self.link.send(self.greeting())
        self.link.send(self.frame(step, norms, **fields))

    def log(self, step, **values):
        logged = {name: frames.Logged(value, 1) for name, value in values.items()}
        self.link.send(StepFrame(self.process, self._next(), step, time.time(), logged=logged))

    def close(self):
        self.link.send(frames.Farewell(self.process, self._next()))
        self.link.close()

    def _next(self):
        self.sequence += 1
        return self.sequence
