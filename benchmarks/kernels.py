"""Each kernel's speed on one large tensor, against a plain read of it."""

import argparse
import time

import numpy as np
import torch

from trainvitals.kernels.summarise import Summariser


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    wait = torch.get_device_module(device).synchronize
    fused, portable = Summariser(fused=True), Summariser(fused=False)
    print(f"\nkernels on 512 MB, {device}: GB/s, and the median share of sum()'s speed in the same round")
    for dtype in (torch.float32, torch.bfloat16):
        tensor = torch.randn((512 << 20) // dtype.itemsize // 1024, 1024, dtype=dtype, device=device)
        readers = {
            "sum()": lambda it: it.view(torch.float32).sum(),
            "fused": lambda it: fused([it]),
            "fused, with token norms": lambda it: fused([it], by_token=True),
            "portable": lambda it: portable([it]),
        }
        seconds = {label: [] for label in readers}
        for _ in range(12):
            for label, read in readers.items():
                wait()
                started = time.perf_counter()
                read(tensor)
                wait()
                seconds[label].append(time.perf_counter() - started)
        # The first rounds compile the kernel and check it.
        seconds = {label: np.array(values[3:]) for label, values in seconds.items()}
        for label, values in seconds.items():
            share = np.median(seconds["sum()"] / values)
            print(f"  {dtype!s:16}{label:25}{tensor.nbytes / np.median(values) / 1e9:8.1f}{share:7.0%}")


if __name__ == "__main__":
    main()
