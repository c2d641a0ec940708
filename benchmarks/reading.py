"""Times the reading commands on a synthetic archive in the shape of Llama 7B with the default signals.

    python -m benchmarks.reading [--steps 10000 100000]

The archive takes about 1 GB for 100,000 steps, in a temporary folder. The page is drawn by the `chromium`
on PATH, through Playwright.
"""

import argparse
import gzip
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.segments import SEGMENT_BYTES

STACK, RANKS, INTERVAL = "model.layers", 8, 10
PARTS = {"self_attn": "attn", "mlp": "mlp"}
WEIGHTS = [*(f"self_attn.{it}_proj" for it in "qkvo"), *(f"mlp.{it}_proj" for it in ("gate", "up", "down"))]
NORMS = ["input_layernorm", "post_attention_layernorm"]
# Formatting every row would take minutes, so neighbouring steps share theirs. No figure has more points.
STAGES = 400
RANDOM = np.random.default_rng(0)


def labels(signal, layers):
    """The name, layer, stack and part of each tensor, and its depth."""
    if signal in ("activation", "activation_grad", "residual"):
        leaves = [""] * (signal != "residual") + [f".{it}" for it in PARTS] * (signal != "activation_grad")
        outside = []
    else:
        leaves, outside = (
            [f".{it}.weight" for it in WEIGHTS + NORMS],
            ["model.embed_tokens", "model.norm", "lm_head"],
        )
    inside = [
        (f"{STACK}.{depth}{leaf}", f"{STACK}.{depth}", STACK, PARTS.get(f"{leaf}.".split(".")[1]), depth)
        for depth in range(layers)
        for leaf in leaves
    ]
    rows = inside + [(f"{name}.weight", name, None, None, 0) for name in outside]
    return pl.DataFrame(rows, ["name", "layer", "stack", "part", "depth"], orient="row")


def sizes(places, progress, falling):
    trend = 1 / (1 + 3 * progress) if falling else 1 + 2 * progress
    return (1 + places["depth"].to_numpy() / 8) * trend * RANDOM.lognormal(0, 0.03, len(places))


def tensor_lines(signal, places, progress):
    rms, count = sizes(places, progress, "grad" in signal) * (1e-5 if "grad" in signal else 0.1), 1 << 24
    scales = {"mean": 1e-3, "min": -5, "max": 5, "abs_mean": 0.8, "weight_ratio": 0.01}
    rows = places.with_columns(
        **{name: rms * scale * RANDOM.uniform(0.9, 1.1, len(rms)) for name, scale in scales.items()},
        **{
            "rms": rms,
            "var": rms**2,
            "norm": rms * count**0.5,
            "token_norm": rms * 64,
            "sampled_fraction": 1.0,
        },
        **{
            "signal": pl.lit(signal),
            "cycle": None,
            "count": count,
            "zeros": 0,
            "nonfinite": 0,
            "revision": 0,
        },
    )
    text = rows.select(list(TABLES["tensors"])[2:]).write_csv(
        include_header=False, float_scientific=True, float_precision=7
    )
    return text.encode().splitlines(keepends=True)


def json_lines(table, places, progress):
    given = places.to_dict(as_series=False) | {"host": ["node"] * len(places), "rank": range(len(places))}
    columns = {}
    for name, column in list(TABLES[table].items())[2:]:
        if column.kind == "float":
            columns[name] = (sizes(places, progress, False) / (40 if table == "collapse" else 1)).tolist()
        else:
            columns[name] = given.get(name, [{"revision": 0, "rows": 64}.get(name)] * len(places))
    rows = zip(*columns.values(), strict=True)
    return [format.json_line(dict(zip(columns, row, strict=True)))[1:] for row in rows]


def step_line(step, steps, spike):
    norm = (40 if step == spike else 0.3 + 3 / step**0.5) * RANDOM.lognormal(0, 0.1)
    warmup, seconds = steps // 50, RANDOM.normal(4, 0.03)
    row = dict.fromkeys(TABLES["steps"]) | {
        **{"attempt": 1, "step": step, "time": 1.8e9 + 4 * step, "missing_ranks": [], "revision": 0},
        "loss": 1.7 + 9 / step**0.35 + RANDOM.normal(0, 0.03) + 2 * (step == spike),
        **{"grad_norm": norm, "reported_grad_norm": norm, "clip_threshold": 1.0, "clipped": norm > 1},
        "lr": 3e-4
        * min(step / warmup, 0.55 + 0.45 * math.cos(math.pi * max(step - warmup, 0) / (steps - warmup))),
        **{"tokens": 4e6, "tokens_per_second": 4e6 / seconds, "step_seconds": seconds, "skipped": False},
    }
    return format.json_line(row | ({} if step % (steps // 20) else {"val_loss": 1.75 + 9 / step**0.35}))


def write_segments(folder, suffix, header, pieces):
    folder.mkdir(parents=True)
    number, held, size = 1, [], 0
    for step, data in pieces:
        held.append((step, data))
        if (size := size + len(data)) >= SEGMENT_BYTES:
            whole = header + b"".join(data for _, data in held)
            (folder / f"0001-{number:06}.steps-{held[0][0]}-{step}{suffix}.gz").write_bytes(
                gzip.compress(whole, 1)
            )
            number, held, size = number + 1, [], 0
    (folder / f"0001-{number:06}{suffix}").write_bytes(header + b"".join(data for _, data in held))


def periodic(steps, prefix, make_lines, *arguments):
    stage, lines = None, []
    for step in range(INTERVAL, steps + 1, INTERVAL):
        if stage != (stage := step * STAGES // steps):
            lines = [b"", *make_lines(*arguments, step / steps)]
        yield step, (prefix % step).join(lines)


def write_archive(folder, steps, layers=32):
    node, spike = folder / format.NODES / "node", steps * 6 // 10
    write_segments(
        node / "steps", ".jsonl", b"", ((it, step_line(it, steps, spike)) for it in range(1, steps + 1))
    )
    (folder / format.RUN_FILE).write_text(f'{{"format": 1, "run": "{folder.name}"}}')
    alert = {"attempt": 1, "step": spike, "kind": "grad_spike", "severity": "critical", "raised_step": spike}
    alert |= {"end_step": spike, "name": f"{STACK}.0", "message": "a synthetic spike", "revision": 0}
    write_segments(node / "alerts", ".jsonl", b"", [(spike, format.json_line(alert))])
    header = ",".join(TABLES["tensors"]).encode() + b"\n"
    for signal in (
        "grad",
        "param",
        "exp_avg",
        "exp_avg_sq",
        "update",
        "activation",
        "activation_grad",
        "residual",
    ):
        pieces = periodic(steps, b"1,%d,", tensor_lines, signal, labels(signal, layers))
        write_segments(node / "tensors" / signal, ".csv", header, pieces)
    parts = labels("residual", layers)
    tables = {
        "collapse": parts,
        "groups": labels("activation", layers),
        "stacks": parts[:2],
        "ranks": parts[:RANKS],
    }
    for table, places in tables.items():
        write_segments(
            node / table,
            ".jsonl",
            b"",
            periodic(steps, b'{"attempt":1,"step":%d,', json_lines, table, places),
        )


def measure(*arguments):
    """Seconds on the clock and of the processors, and the peak of resident memory in MB."""
    start = time.monotonic()
    child = subprocess.Popen(
        [sys.executable, "-m", "trainvitals_daemon", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"trainvitals {arguments} failed"
    clock, processor = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return f"{clock:.2f} s | {processor:.2f} s | {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


def seconds_to_draw(path):
    """From the start of loading until the four training curves are there."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1400, "height": 1400}
        )
        page.goto(path.as_uri(), wait_until="commit")
        page.locator("#sheet-training .card:nth-child(4) .trace").first.wait_for(state="attached")
        return (
            page.evaluate("new Promise((done) => requestAnimationFrame(() => done(performance.now())))")
            / 1000
        )


def main(lengths):
    print("| Steps | Command | Clock | Processor | Peak memory |\n| --- | --- | --- | --- | --- |")
    print(f"| | `--help` | {measure('--help')} |", flush=True)
    for steps in lengths:
        with tempfile.TemporaryDirectory() as name:
            run = Path(name, "llama-7b")
            # In a process of its own, since a child's peak memory begins at its parent's.
            code = f"from benchmarks.reading import *; write_archive(Path({str(run)!r}), {steps})"
            subprocess.run([sys.executable, "-c", code], check=True)
            for command in ("analyze", "report", "top"):
                print(f"| {steps:,} | `{command}` | {measure(command, run)} |", flush=True)
            page = run / "report.html"
            size = page.stat().st_size / 1e6
            print(f"| {steps:,} | the page, of {size:.1f} MB | {seconds_to_draw(page):.2f} s | | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Times the reading commands.")
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 100_000])
    main(parser.parse_args().steps)
