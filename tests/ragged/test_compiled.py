"""What a training step compiles to, for a card that need not be there."""

import re

import jax
import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from tests.cuda_tools import disassembled
from tests.helpers import BF16, F32, absent_card, needs_cuda_tools, spec

pytestmark = needs_cuda_tools


@pytest.mark.parametrize(("dtype", "groups"), [(BF16, 4), (BF16, 1024), (F32, 32)])
def test_three_launches_with_no_spills(dtype, groups, monkeypatch, tmp_path):
    built = []

    def build(name, source, arch):
        built.append(compiler.compile_uncached(name, source, arch))
        return built[-1].cubin

    def step(x, w, sizes, g):
        y, pull_back = jax.vjp(lambda x, w: gm.ragged_dot(x, w, sizes, implementation="cuda"), x, w)
        return y, *pull_back(g)

    monkeypatch.setattr(compiler, "cubin_for", build)
    x, w = spec(8192, 1024, dtype=dtype), spec(groups, 1024, 1024, dtype=dtype)
    card = jax.sharding.make_single_device_sharding(absent_card(major=9))
    sizes = spec(groups, dtype="int32")
    program = jax.jit(step, out_shardings=card).lower(x, w, sizes, x).compile()
    assert len(built) == 3
    for kernel in built:
        assert kernel.log == ""  # ptxas reports serialised wgmma only here.
        assert len(re.findall(r"HGMMA.*gsb0", disassembled(kernel.cubin, tmp_path).sass)) == 1
    if dtype == BF16:
        assert program.memory_analysis().temp_size_in_bytes < 1024
