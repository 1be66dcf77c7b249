import re
import sys

import jax
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._cases.selftest import Check, WrongValues
from jax_gpumem.selftest import __main__ as selftest
from jax_gpumem.selftest._families import FAMILIES
from tests.helpers import launches_in, needs_cuda_tools

FAKE_CHILD = """
import json, os, sys, time
name = "".join(sys.argv[1:])
if not name:
    print("a warning")
    supported = ["cuda-permute", "cuda-indexing", "cuda-gemm-tf32", "pallas-permute"]
    print(json.dumps({"facts": {"device": "Some card"}, "supported": supported}))
elif name == "cuda-indexing":
    sys.exit("take: 3 elements are wrong")
elif name == "pallas-permute":
    os.abort()
elif name == "cuda-gemm-tf32" and "JAX_GPUMEM_BARRIER_TIMEOUT_MS" in os.environ:
    sys.exit("gpumem: pipeline.cuh:40: timed out" + "\\nnoise" * 50)
elif name == "cuda-gemm-tf32":
    print("the case that hangs", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def fake_child(monkeypatch):
    monkeypatch.delenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", raising=False)
    monkeypatch.setattr(selftest, "_CHILD", [sys.executable, "-c", FAKE_CHILD])


def test_a_failure_a_hang_and_a_crash_each_cost_one_family(fake_child, capsys):
    assert selftest.main(["--timeout", "4"]) == 1
    report = " ".join(re.sub(r"\d+ s\n", "", capsys.readouterr().out).split())
    for part in (
        "device Some card",
        "cuda-permute passed",
        "cuda-indexing FAILED take: 3 elements are wrong",
        "cuda-gemm-tf32 TIMED OUT the case that hangs",
        "barrier wait: FAILED gpumem: pipeline.cuh:40: timed out",
        "pallas-permute CRASHED",
        "Not for this card: cuda-gemm-mma-sync,",
        "1 of 4 families passed",
    ):
        assert part in report


def test_only_the_named_families_run(fake_child, capsys):
    assert selftest.main(["cuda-permute"]) == 0
    assert "1 of 1 families passed" in capsys.readouterr().out


def test_with_no_gpu_nothing_passes(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert selftest.main([]) == 2
    assert re.search(r"not an NVIDIA GPU.*Nothing ran", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("argv", "message"), [(["gemm"], "no family 'gemm'"), (["--timeout", "nan"], "above 0")]
)
def test_bad_arguments_are_named(capsys, argv, message):
    with pytest.raises(SystemExit):
        selftest.main(argv)
    assert message in capsys.readouterr().err


CHECKS = {
    "products": FAMILIES["cuda-gemm-other-shapes"].comparisons,
    "permutations": FAMILIES["cuda-permute"].comparisons,
    "indexing": FAMILIES["cuda-indexing"].comparisons,
    "ragged": lambda: FAMILIES["pallas-ragged"].comparisons(rows=100),
    "gate": lambda: FAMILIES["cuda-ragged-mma-sync-gate"].comparisons(rows=100),
    "gathered": lambda: FAMILIES["cuda-ragged-gather"].comparisons(rows=100),
}


@pytest.mark.sweep
@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_the_checks_pass_on_xla_and_find_one_wrong_element(monkeypatch, check):
    family = Check("xla", "name", check)
    family.run()
    for op in ("einsum", "transpose", "scatter_reduce", "ragged_dot", "gated_ragged_dot"):
        right = getattr(gm, op)

        def wrong(*args, right=right, **keywords):
            result = right(*args, **keywords)
            return result.at[(1,) * result.ndim].set(np.nan)

        monkeypatch.setattr(gm, op, wrong)
    with pytest.raises(WrongValues, match=r"1 of \d+ elements are wrong, from \(1, 1"):
        family.run()


@pytest.mark.slow
@needs_cuda_tools
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_lowers_to_its_kernels(name):
    """So that the first run on a card meets no error that could have been found without one."""
    family = FAMILIES[name]
    arch = next(x for x in ("sm_86", "sm_100a", "sm_90a") if family.runs_on(Card.from_arch(x)))
    with gm.options(arch=arch, implementation=family.implementation):
        traced = jax.jit(lambda: [found for _, found, _ in family.comparisons()]).trace()
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = launches_in(text) if family.implementation == "cuda" else text.count("@mosaic_gpu")
    most_results = {"reductions": 6, "rows": 3, "rotary": 3, "few-rows": 2, "cache-update": 2}
    results_per_kernel = most_results.get(family.name, 1)
    assert kernels * results_per_kernel >= len(traced.out_info) > 0


@pytest.mark.gpu
def test_on_the_card(capsys):
    assert selftest.main(["cuda-gemm-k-groups", "cuda-gemm-two-ctas-dynamic"]) == 0
    assert "1 of 1 families passed" in capsys.readouterr().out
