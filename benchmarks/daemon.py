"""The daemon under synthetic ranks that speak the real protocol: 8 ranks of 1,000 tensors each."""

import contextlib
import io
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.footprint import megabytes
from tests.support.processes import DaemonProcess, eventually, get
from tests.support.ranks import Rank
from trainvitals.protocol import frames, summary
from trainvitals.protocol.frames import Entry

RANKS, TENSORS = 8, 1000


class Job:
    def __init__(self, daemon, name, sharded):
        self.name, self.steps = name, 0
        generator = np.random.default_rng(0)
        self.ranks = [
            Rank(daemon.endpoint, rank, RANKS, 4 << 20, run=name, interval=10) for rank in range(RANKS)
        ]
        self._records = []
        for number, rank in enumerate(self.ranks):
            shard = {"shard": number, "shards": RANKS} if sharded else {}
            layers = [f"layers.{index // 12}" for index in range(TENSORS)]
            rank.entries = [
                Entry("grad", f"{layer}.weight{index % 12}", layer=layer, **shard)
                for index, layer in enumerate(layers)
            ]
            if sharded or not number:
                records = np.array([summary.of_values(generator.normal(size=64)) for _ in range(TENSORS)])
            self._records.append(
                [frames.pack_floats(summary.scaled(records, factor)) for factor in (1, 1000)]
            )
        self._entries = frames.pack_entry_ids(np.arange(TENSORS))

    def step(self, spike=False):
        self.steps += 1
        for rank, records in zip(self.ranks, self._records, strict=True):
            rank.step(self.steps, entries=self._entries, records=records[spike])

    def merged(self, daemon):
        return next((attempt.steps for attempt in daemon.status().attempts if attempt.run == self.name), 0)


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def steady(daemon, job, seconds=15):
    """The share of a core at 10 steps a second."""
    started, used = time.monotonic(), cpu_seconds(daemon)
    for tick in range(10 * seconds):
        time.sleep(max(started + tick / 10 - time.monotonic(), 0))
        job.step()
    return (cpu_seconds(daemon) - used) / (time.monotonic() - started)


def flat_out(daemon, job, steps=3000):
    """Frames a second, never so far ahead that a ring overflows."""
    started, first = time.monotonic(), job.steps
    while job.steps < first + steps:
        for _ in range(20):
            job.step()
        while job.merged(daemon) < job.steps - 20:
            time.sleep(0.005)
    eventually(lambda: job.merged(daemon) == job.steps)
    return steps * RANKS / (time.monotonic() - started)


def alert_delays(daemon, job, spikes=30):
    """Seconds from a spike's first frame to its line in the daemon's log, while scrapes never stop."""
    done, delays = threading.Event(), []

    def scrape():
        while not done.is_set():
            get(f"{daemon.url}/metrics")

    scraper = threading.Thread(target=scrape, daemon=True)
    scraper.start()
    # The ranks repeat each alert.
    with daemon.log.open() as log, contextlib.redirect_stderr(io.StringIO()):
        for _ in range(spikes):
            # Spikes any closer together would become what is usual.
            flat_out(daemon, job, steps=80)
            log.read()
            sent = time.monotonic()
            job.step(spike=True)
            while f"grad_spike at step {job.steps}:" not in log.read():
                assert time.monotonic() < sent + 30, "no alert came"
                time.sleep(0.001)
            delays.append(time.monotonic() - sent)
    done.set()
    scraper.join()
    return delays


def main():
    print(f"\ndaemon, {RANKS} ranks x {TENSORS} tensors")
    for label, sharded in (("shards", True), ("replicas", False)):
        with tempfile.TemporaryDirectory(prefix="tv") as name:
            daemon = DaemonProcess(Path(name))
            try:
                job = Job(daemon, label, sharded)
                share, rate = steady(daemon, job), flat_out(daemon, job)
                median, worst = np.percentile(alert_delays(daemon, job), [50, 100]) * 1e3
                memory, lost = megabytes(daemon.process.pid)[0], daemon.metric("frames_lost_total")
            finally:
                daemon.stop()
        print(
            f"  {label}: {share:.1%} of a core at 10 steps/s; {rate:.0f} frames/s flat out, "
            f"{lost:.0f} lost; {memory:.0f} MB"
        )
        print(f"    frame to alert, during scrapes: median {median:.0f} ms, slowest {worst:.0f} ms")


if __name__ == "__main__":
    main()
