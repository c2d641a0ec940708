"""The CUDA path without a GPU: run in Triton's interpreter, and compiled ahead of time."""

import importlib.util
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.jobs.kernel_cases import DTYPES
from tests.support.processes import execute
from trainvitals.kernels.chunks import COLUMNS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
wide = pytest.mark.wide


def worker(module, function, interpret):
    """Triton reads its mode on import, so each mode has a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(exec, f"import os; os.environ['TRITON_INTERPRET'] = '{interpret}'").result()
        call = f"__import__('importlib').import_module('tests.jobs.{module}').{function}(*arguments)"
        yield lambda *arguments: pool.submit(eval, call, {"arguments": arguments}).result()


@pytest.fixture(scope="module")
def interpreted():
    yield from worker("interpreted", "run", 1)


@pytest.fixture(scope="module")
def build():
    yield from worker("ahead_of_time", "build", 0)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=wide) for seed in (1, 2))])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("check", ["check_lists", "check_activations"])
def test_kernel_agrees_with_float64(interpreted, check, dtype, seed):
    interpreted("agrees_with_float64", check, dtype, seed + 10 * DTYPES.index(dtype))


@pytest.mark.parametrize(
    "behaviour",
    [
        "launches_once_per_dtype_and_per_activation",
        "uploads_a_table_only_when_it_changes",
        "reads_typical_values_once",
        "carries_sums_across_many_tiles",
        "reaches_past_32_bits",
        "plans_few_rows_for_huge_tensors",
        "waits_for_the_trial_on_the_portable_path",
        "gives_way_to_a_failed_compilation",
        "gives_way_without_triton",
    ],
)
def test_cuda_path(interpreted, behaviour):
    interpreted(behaviour)


@pytest.mark.parametrize(
    "column", [column if column == 7 else pytest.param(column, marks=wide) for column in range(COLUMNS)]
)
def test_trial_catches_a_wrong_column(interpreted, column):
    interpreted("gives_way_to_a_wrong_column", column)


def test_host_tensors_do_not_import_triton():
    script = (
        "import sys, torch; from trainvitals.kernels.summarise import Summariser;"
        "Summariser(True)([torch.ones(3), torch.arange(3)]); print('triton' in sys.modules)"
    )
    assert execute(sys.executable, "-c", script).stdout.strip() == "False"


def forms():
    quick = [(80, "float32", True, 0), (90, "bfloat16", False, 32)]
    for capability in (80, 90):
        for dtype in DTYPES:
            for listed, lanes in [(True, 0), *((False, lanes) for lanes in (0, 4, 32, 128, 512))]:
                form = (capability, dtype, listed, lanes)
                yield pytest.param(*form, marks=() if form in quick else wide)


@pytest.mark.parametrize(("capability", "dtype", "listed", "lanes"), list(forms()))
def test_compiled_kernel_can_keep_memory_busy(build, capability, dtype, listed, lanes):
    kernel = build(capability, dtype, listed, lanes)
    assert f".target sm_{capability}" in kernel["ptx"]
    assert len(re.findall(r"ld\.global\S*\.v4\.b32", kernel["ptx"])) == 4
    # A thread's four loads are all issued before it waits for any.
    assert re.search(r"(LDG\.E\.128(?:(?!FMNMX).)*){4}", kernel["sass"], re.DOTALL)
    # Four programs of 128 threads then share a multiprocessor's 65,536 registers.
    assert kernel["REG"] <= 128
    assert kernel["STACK"] == kernel["LOCAL"] == 0
    assert kernel["serves_any_size"]
