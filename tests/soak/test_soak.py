"""Short runs of the long checks, and faults planted to show that they can fail."""

import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from tests.helpers import ROOT, needs_cuda_tools, spec
from tests.simulator.in_jax import only_without_a_gpu, simulate_launches
from tests.soak import campaign, cases, memory, threads
from tests.soak.families import dense
from tests.soak.guards import Guards

pytestmark = needs_cuda_tools

FIRST_OF_EACH = {x.__name__: cases.FAMILIES.index(x) * cases.GROUP for x in cases.FAMILIES}


def soak(*arguments):
    command = [sys.executable, "-m", "tests.soak", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def small(number):
    return cases.drawn(0, number, scale=0.1)[1]


@pytest.mark.slow
@pytest.mark.parametrize("number", FIRST_OF_EACH.values(), ids=FIRST_OF_EACH)
def test_the_references_agree_with_xla(number):
    outcome = cases.run(number, "xla", small(number), None)
    assert outcome.verdict == "passed", outcome


@only_without_a_gpu
@pytest.mark.slow
def test_a_case_passes_on_the_simulated_kernel(monkeypatch):
    simulate_launches(monkeypatch, Card(HOPPER))
    outcome = cases.run(0, "cuda", cases.drawn(0, 0, scale=0.02)[1], None)
    assert outcome.verdict == "passed", outcome


@pytest.mark.gpu
def test_each_family_passes_on_the_card():
    done = soak("cases", "--only", *FIRST_OF_EACH.values())
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_number_names_one_case_and_a_group_one_kernel():
    assert cases.family_of(0) is dense.matmul
    first, again, next_one = (small(number) for number in (0, 0, 1))
    jax.tree.map(np.testing.assert_array_equal, first.arguments, again.arguments)
    assert first.arguments[0].shape != next_one.arguments[0].shape
    assert first.arguments[0].dtype == next_one.arguments[0].dtype


@pytest.mark.parametrize("error", [1, np.nan])
def test_one_wrong_element_fails_its_case(error):
    case = small(0)

    def planted(*arguments):
        result = case.function(*arguments)
        return result.at[(-1,) * result.ndim].add(error)

    outcome = cases.run(0, "xla", dataclasses.replace(case, function=planted), None)
    assert (outcome.verdict, outcome.detail[:15]) == ("wrong", "result 0: 1 of ")


def test_a_case_that_passes_by_the_guards_fails():
    outcome = cases.run(0, "xla", small(0), Guards())
    assert (outcome.verdict, outcome.detail) == ("wrong", "no kernel ran between guards")


def misbehave(connection):
    """A worker that refuses case 1, dies in case 2 and hangs in case 4."""
    connection.send("a device")
    while (number := connection.recv()) != 2:
        time.sleep(1000 * (number == 4))
        connection.send(cases.Outcome(number, "refused" if number == 1 else "passed"))
    os._exit(7)


@pytest.mark.slow
def test_a_refusal_is_made_up_for_and_a_death_or_a_hang_costs_one_case():
    class Impatient(campaign.Worker):
        def message(self, patience):
            return super().message(0 if self.numbers[:1] == [4] else patience)

    stream = campaign.outcomes(lambda: Impatient(misbehave), 1, iter(range(99)), 4, patience=300)
    assert [(x.number, x.verdict, x.detail) for _, x in stream] == [
        (0, "passed", ""),
        (1, "refused", ""),
        (2, "error", "the worker ended with status 7"),
        (3, "passed", ""),
        (4, "error", "the worker hung for 0 s"),
    ]


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def workload(request):
    product = functools.partial(gm.matmul, preferred_element_type=np.float32)
    return threads.Workload(product, spec(16, 24), spec(24, 8), implementation=request.param)


def test_threads_find_one_changed_bit_in_every_launch(workload):
    crew = threads.Crew(8, patience=300)
    changed, _ = threads.run([workload], 640, crew)
    assert (changed.tolist(), sum(crew.launches)) == ([0], 640)
    planted = np.array(workload.expected[-1])
    planted.view(np.uint32)[-1, -1] ^= 1
    workload.expected[-1] = jax.device_put(planted)
    assert crew.launch([workload], 80 * workload.launches).tolist() == [80]


def test_a_leak_of_small_blocks_is_found():
    libc, before = ctypes.CDLL(None), memory.in_use()
    libc.malloc.restype = ctypes.c_void_p
    blocks = np.fromiter((libc.malloc(1) for _ in range(100_000)), np.uint64)
    grown = threads.grown([before, memory.in_use()])
    for block in blocks.tolist():
        libc.free(ctypes.c_void_p(block))
    assert memory.HEAP in grown


@pytest.mark.slow
def test_a_hang_ends_the_process_with_its_stacks():
    code = "from tests.soak.threads import *; Crew(2, 0.1).together(lambda i: time.sleep(i * 99))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "in <lambda>" in done.stderr) == (1, True)
