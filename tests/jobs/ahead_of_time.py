"""Compiles the Triton kernel for a GPU that is not there, by the product's own call."""

import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from trainvitals.kernels.fused_cuda_kernel import summarise
from trainvitals.kernels.fused_cuda_launch import OPTIONS, Launcher


def build(capability, dtype, listed, lanes):
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    launcher = Launcher(torch.device("cpu"), getattr(torch, dtype), listed, lanes)
    kernel = launcher.compiled
    other_sizes = summarise.warmup(1 << 40, 4, 1 << 33, 1, 7, *launcher._constants, **OPTIONS)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", dump)}
    return usage | {"ptx": kernel.asm["ptx"], "sass": dump, "serves_any_size": other_sizes is kernel}
