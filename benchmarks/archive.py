"""A long run of a Llama-7B-shaped model at default settings: the archive's size and the daemon's cost.

Each record is drawn afresh around a level of its own, with full-length digits, so that nothing compresses
better than real figures would. One rank sends everything; `ranks` would have a row more for each further one.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.daemon import cpu_seconds
from benchmarks.footprint import megabytes
from tests.support.processes import DaemonProcess, eventually
from tests.support.ranks import Rank
from trainvitals.protocol import frames, summary
from trainvitals.protocol.frames import Entry, Phases, Position
from trainvitals.protocol.ring import Activity

LAYERS, WIDTH, INNER, VOCABULARY, TOKENS, INTERVAL = 32, 4096, 11008, 32000, 1 << 22, 10
WEIGHTS = {
    **{f"self_attn.{name}_proj": ("attn", WIDTH * WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": ("mlp", WIDTH * INNER) for name in ("gate", "up", "down")},
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), ("", WIDTH)),
}
PARTS = {"self_attn": "attn", "mlp": "mlp"}


def parameters(signal):
    def entry(name, size, **place):
        return Entry(
            signal, f"{name}.weight", sampled_from=size * (signal == "update" and size > WIDTH), **place
        ), size

    for name, size in (
        ("model.embed_tokens", VOCABULARY * WIDTH),
        ("model.norm", WIDTH),
        ("lm_head", VOCABULARY * WIDTH),
    ):
        yield entry(name, size, layer=name)
    for depth in range(LAYERS):
        for name, (part, size) in WEIGHTS.items():
            layer = f"model.layers.{depth}"
            yield entry(f"{layer}.{name}", size, layer=layer, position=Position("model.layers", depth, part))


def streams(signal, parts):
    for depth in range(LAYERS):
        for name, part in parts.items():
            layer = f"model.layers.{depth}"
            place = {"layer": layer, "position": Position("model.layers", depth, part)}
            yield Entry(signal, f"{layer}.{name}".strip("."), 0, shards=0, **place), TOKENS * WIDTH


class Llama:
    def __init__(self, endpoint):
        every = [*streams("activation", {"": ""}), *streams("activation_grad", {"": ""}), *parameters("grad")]
        periodic = [*streams("activation", PARTS), *streams("residual", PARTS)]
        periodic += (
            it for signal in ("param", "exp_avg", "exp_avg_sq", "update") for it in parameters(signal)
        )
        self.rank, self.generator = (
            Rank(endpoint, ring_bytes=64 << 20, interval=INTERVAL),
            np.random.default_rng(0),
        )
        self.rank.entries = [entry for entry, _ in (*every, *periodic, *streams("collapse", PARTS))]
        self.counts = np.array(
            [min(size, 8000) if entry.sampled_from else size for entry, size in every + periodic], float
        )
        self.is_stream = np.array([entry.shards == 0 for entry, _ in every + periodic])
        self.levels, self.every = self.generator.lognormal(-6, 2, len(self.counts)), len(every)
        # The daemon keeps only three figures of a Gram matrix, so small ones do.
        rows = self.generator.normal(size=(997, 5, 8))
        self.grams = [np.append(8, (it @ it.T)[np.tri(5, dtype=bool)]) for it in rows]

    def step(self, step):
        count = self.every if step % INTERVAL else len(self.counts)
        noise, elements = self.generator.lognormal(0, 0.05, (7, count)), self.counts[:count]
        size, records = self.levels[:count] * noise[0], np.zeros((count, summary.WIDTH))
        records[:, summary.COUNT], records[:, summary.M2] = elements, size**2 * elements
        records[:, summary.MEAN], records[:, summary.ABS_SUM] = (
            size * (noise[1] - 1),
            0.7 * size * noise[2] * elements,
        )
        records[:, summary.MIN], records[:, summary.MAX] = -9 * size * noise[3], 9 * size * noise[4]
        records[:, summary.TOKENS] = TOKENS * self.is_stream[:count]
        records[:, summary.TOKEN_NORM_SUM] = records[:, summary.TOKENS] * 60 * size * noise[5]
        loss, seconds, norm, *phases = (
            np.array([2, 1, 0.5, 0.1, 0.3, 0.4, 0.1, 0.1]) * noise[6, :8]
        ).tolist()
        sampled = range(len(self.counts), len(self.rank.entries)) if count > self.every else ()
        vectors = [
            frames.Vector(
                it,
                frames.pack_floats(
                    self.grams[(it + step) % 997] * noise[6, it % count]
                    + np.append(0, noise[:, :3].ravel()[:15] * 0.01)
                ),
            )
            for it in sampled
        ]
        self.rank.link.ring.mark(Activity(step, "between", outside=True))
        self.rank.step(
            step,
            entries=frames.pack_entry_ids(np.arange(count)),
            records=frames.pack_floats(records),
            signals=list(
                {entry.signal for entry in self.rank.entries[:: 16 if sampled else 10**6]}
                | {"grad", "activation_grad"}
            ),
            vectors=vectors,
            loss=loss,
            seconds=seconds,
            phases=Phases(*phases),
            batch_fingerprint=hash(loss) % frames.MAX_STEP,
            rates=[frames.Rate(0, 1, 3e-4 * (1 - step / 3e6))],
            clips=[frames.Clip(1.0, norm)],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    print(f"\na Llama-7B shape, {steps:,} steps")
    with tempfile.TemporaryDirectory(prefix="tv") as name:
        daemon = DaemonProcess(Path(name))
        try:
            job, used = Llama(daemon.endpoint), cpu_seconds(daemon)
            for step in range(1, steps + 1):
                job.step(step)
                while step % 200 == 0 and sum(it.steps for it in daemon.status().attempts) < step - 400:
                    time.sleep(0.05)
                if step % (steps // 10) == 0:
                    before, used = used, cpu_seconds(daemon)
                    cost, memory = (used - before) / (steps // 10) * 1e3, megabytes(daemon.process.pid)[0]
                    print(f"  to step {step:9,}: {cost:.2f} ms of CPU a step, {memory:.0f} MB", flush=True)
            job.rank.close()
            (attempt,) = eventually(lambda: [it for it in daemon.status().attempts if it.finished])
        finally:
            daemon.stop()
        assert (attempt.steps, attempt.frames_lost) == (steps, 0)
        sizes = {
            it.name: sum(file.stat().st_size for file in it.rglob("*.*")) / 1e6
            for it in daemon.archive.glob("job/nodes/*/*")
        }
    print(
        f"  archive: {sum(sizes.values()):.0f} MB;",
        ", ".join(f"{table} {size:.0f}" for table, size in sizes.items()),
    )


if __name__ == "__main__":
    main()
