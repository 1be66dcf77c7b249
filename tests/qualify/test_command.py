"""The command, with children that stand in for a card's, and its measuring, in the simulator."""

import json
import sys

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem import _timing
from jax_gpumem._autotune import measure
from jax_gpumem._card import AMPERE, HOPPER, Card
from jax_gpumem._cases import benchmark
from jax_gpumem._cases.selftest import Check, integers
from jax_gpumem._core import qualification
from jax_gpumem._core.op import OPS
from jax_gpumem._core.qualification import Ceilings, Findings
from jax_gpumem._ops.dense.cases.benchmark import Product
from jax_gpumem._ops.dense.op import Dense
from jax_gpumem.bench import _measure as bench
from jax_gpumem.qualify import __main__ as command
from jax_gpumem.qualify import _child, _measure, _process
from jax_gpumem.qualify._families import FAMILIES, Family
from jax_gpumem.qualify._selection import cases_to_time
from tests.helpers import needs_cuda_tools, spec
from tests.simulator.in_jax import only_without_a_gpu, pretend_to_have, simulate_launches

CARD = Card(HOPPER, 78, "Test Card 9")
EARLIER = Findings("0.1.0", None, ("earlier",))
FAKE_CHILD = """
import json, os, sys, time

def send(**message):
    print("noise\\njax_gpumem.qualify:", json.dumps(message) + "more noise", flush=True)

task = sys.argv[-1]
if task == "card":
    send(result={"compute_capability": [9, 0], "sm_count": 78, "name": "Test Card 9"})
elif task == "ceilings":
    send(result={"sm_count": 78, "flops_per_second": 1e14, "bytes_per_second": 3e12})
send(step=f"checking {task}", runs_kernels=task != "loss")
if task == "dense":
    timing = {"case": "a case", "kernels": ["dot"], "microseconds": 10, "xla_microseconds": 20}
    send(result={"release": "0.1.0", "fault": None, "checked": ["dot"], "timings": [timing]})
elif task == "ragged":
    sys.exit("an illegal address")
elif task == "fp8":
    time.sleep(600)
elif task == "rows":
    send(excuse="the card is out of memory")
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def fake_child(monkeypatch):
    monkeypatch.setattr(_process, "_CHILD", [sys.executable, "-S", "-c", FAKE_CHILD])


def stored():
    return qualification.of(CARD).families


@pytest.mark.usefixtures("fake_child")
def test_an_error_a_hang_and_a_crash_each_cost_one_family(capsys):
    qualification.store_findings(CARD, "rows", EARLIER)
    assert command.main(["ragged", "fp8", "conv", "rows", "loss", "dense", "--timeout", "4"]) == 1
    assert {name: x.fault for name, x in stored().items()} == {
        "ragged": "it raised an error while checking ragged",
        "fp8": "it took over 4 s while checking fp8",
        "conv": "it crashed while checking conv",
        "rows": None,
        "dense": None,
    }
    assert stored()["rows"] == EARLIER
    assert qualification.of(CARD).ceilings == Ceilings(78, 1e14, 3e12)
    report = " ".join(capsys.readouterr().out.split())
    for part in (
        "100 TFLOP/s and 3.00 TB/s",
        "an illegal address",
        "NOT JUDGED, so its record stays as it was: it crashed while checking loss",
        "dense (6 of 6) checking dense",
        "won dot (qualify measured it at 2.00",
        "1 of 6 families passed",
    ):
        assert part in report


@pytest.mark.usefixtures("fake_child")
def test_an_interrupted_run_keeps_every_record(monkeypatch):
    def say(text):
        if "checking fp8" in text:
            raise KeyboardInterrupt

    qualification.store_findings(CARD, "fp8", EARLIER)
    monkeypatch.setattr(command, "_say", say)
    assert command.main(["dense", "fp8"]) == 130
    assert (stored()["dense"].checked, stored()["fp8"]) == (("dot",), EARLIER)


@pytest.mark.usefixtures("fake_child")
def test_the_record_s_place_is_checked_before_anything_is_measured(folder, monkeypatch, capsys):
    monkeypatch.setenv("JAX_GPUMEM_TUNING_DIR", str(folder / "new"))
    assert command.main(["dense"]) == 0
    path = qualification.path_for(CARD)
    path.write_text(newer := path.read_text().replace('"version": 1', '"version": 2'))
    capsys.readouterr()
    assert command.main([]) == 2
    monkeypatch.setenv("JAX_GPUMEM_TUNING_DIR", str(path))
    assert command.main([]) == 2
    report = capsys.readouterr().out
    assert f"{path} has format version 2" in report
    assert "cannot be written" in report
    assert "TFLOP" not in report
    assert path.read_text() == newer


@pytest.mark.slow
def test_with_no_gpu_it_says_so_and_stores_nothing(folder, monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert command.main([]) == 2
    assert "the first device is cpu, and the kernels need" in capsys.readouterr().out
    assert not any(folder.iterdir())


def test_every_family_is_found():
    assert set(FAMILIES) == {op.family for op in OPS.values() if op.has_cases} - {None}
    assert all(x.checks_for(CARD) and x.cases for x in FAMILIES.values())


@pytest.mark.slow
@needs_cuda_tools
@only_without_a_gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_a_few_cases_to_time(name, monkeypatch):
    pretend_to_have(monkeypatch, h100 := Card(HOPPER, name="NVIDIA H100"))
    monkeypatch.setattr(Card, "present", lambda: h100)
    qualification.store_findings(h100, name, Findings("0.1.0", "an earlier run failed"))
    assert 0 < len(cases_to_time(FAMILIES[name])) <= 10


OLDER, TINY = Card(AMPERE, 108, "Test Card 8"), Product(16, 64, 64)


def product(error=0):
    a, b = integers((16, 64), "bfloat16"), integers((64, 64), "bfloat16", 1)
    # JAX's cache of eager ops does not know that the card is pretended.
    found = jax.jit(lambda a, b: gm.matmul(a, b))(a, b)
    yield "a product", found, a.astype(np.float32) @ b.astype(np.float32) + error


@pytest.fixture
def child(monkeypatch, capsys):
    """Runs a child's task here, at tiny sizes, and returns its messages."""
    simulate_launches(monkeypatch, OLDER)
    monkeypatch.setattr(Card, "present", lambda: OLDER)
    monkeypatch.setattr(Dense, "why_default", lambda *_, **__: "it is tiny")
    monkeypatch.setattr(benchmark, "_MAX_SETS", 1)
    monkeypatch.setattr(measure, "MAX_INPUT_SETS", 2)

    def run(*arguments, check=product):
        checks = [Check("cuda", "tiny", check, lambda _: True), Check("cuda", "Hopper's", None)]
        monkeypatch.setitem(FAMILIES, "dense", Family("dense", checks, [TINY]))
        _child.main(*arguments)
        lines = filter(None, capsys.readouterr().out.splitlines())
        return [json.loads(line.removeprefix(_process._MARK)) for line in lines]

    return run


def clock(*times):
    """Runs each contender once, and gives it the next of these seconds."""
    rest = iter(times)
    return lambda runs, *_: {name: [run(1) or next(rest)] for name, run in runs.items()}


@pytest.mark.slow
@needs_cuda_tools
@only_without_a_gpu
class TestMeasuring:
    def test_the_ceilings(self, child, monkeypatch):
        monkeypatch.setattr(_measure, "_PRODUCT_SIDE", 10)
        monkeypatch.setattr(_measure, "_ARRAY_ELEMENTS", 100)
        monkeypatch.setattr(_timing, "time_in_turns", clock(2e-6, 4e-6))
        assert Ceilings.parse(child("ceilings")[0]["result"]) == Ceilings(108, 2e9, 2e8)
        assert child("card")[0]["result"]["compute_capability"] == [8, 0]

    def test_a_kernel_that_passes_and_wins_becomes_the_default(
        self, child, monkeypatch, simulated_kernels
    ):
        # The first timing is disturbed.
        monkeypatch.setattr(bench, "time_in_turns", clock(9e-4, 2e-4, 1e-4, 2e-4))
        *steps, last = child("family", "dense")
        assert [x["step"] for x in steps if x["runs_kernels"]] == [
            "checking tiny",
            f"timing {TINY}",
        ]
        assert len(simulated_kernels) == 5
        found, kernels = Findings.parse(last["result"]), ("dot: 16-bit, mma.sync",)
        assert (found.checked, found.timings[0].kernels) == (kernels, kernels)
        assert found.timings[0].ratio == 2

        operands = spec(16, 64), spec(64, 64)
        assert gm.explain(gm.matmul, *operands)[0].implementation == "xla"
        qualification.store_findings(OLDER, "dense", found)
        assert gm.explain(gm.matmul, *operands)[0].implementation == "cuda"

    def test_a_wrong_value_is_a_fault(self, child, monkeypatch):
        fault = child("family", "dense", check=lambda: product(error=1))[-1]["result"]["fault"]
        assert fault.startswith("a product: 1024 of 1024 elements are wrong")
        monkeypatch.setattr(Product, "ours", lambda _, named, a, b: -gm.matmul(a, b))
        assert "an element is off by" in child("family", "dense")[-1]["result"]["fault"]

    def test_a_lack_of_memory_is_no_fault(self, child, monkeypatch):
        def exhaust(*_):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

        for step in "measure", "Programs":
            monkeypatch.setattr(bench, step, exhaust)
            found = Findings.parse(child("family", "dense")[-1]["result"])
            assert found == Findings("0.1.0", None, ("dot: 16-bit, mma.sync",))
        assert "out of memory" in child("family", "dense", check=exhaust)[-1]["excuse"]
