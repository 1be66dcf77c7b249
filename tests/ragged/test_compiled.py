"""What a training step compiles to, for a card that need not be there."""

import re

import jax
import pytest

import jax_gpumem as gm
from jax_gpumem._ops.ragged.forms import Form
from tests.cuda_tools import disassembled
from tests.helpers import BF16, F32, absent_card, lower_for_hopper, needs_cuda_tools, spec

pytestmark = needs_cuda_tools


def with_gradients(fn, differentiated):
    def step(g, *arguments):
        rest = arguments[differentiated:]
        y, pull_back = jax.vjp(lambda *xs: fn(*xs, *rest), *arguments[:differentiated])
        return y, *pull_back(g)

    return step


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "groups"), [(BF16, 1024), (F32, 4)])
def test_three_launches_with_no_spills(dtype, groups, built, tmp_path):
    x, w = spec(8192, 1024, dtype=dtype), spec(groups, 1024, 1024, dtype=dtype)
    card = jax.sharding.make_single_device_sharding(absent_card(major=9))
    step = jax.jit(with_gradients(gm.ragged_dot, 2), out_shardings=card)
    with gm.options(implementation="cuda"):
        lowered = step.lower(x, x, w, spec(groups, dtype="int32"))
    assert len(built) == 3
    for kernel in built:
        assert len(re.findall(r"HGMMA.*gsb0", disassembled(kernel.cubin, tmp_path).sass)) == 1
    if dtype == BF16:
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.slow
def test_a_long_weight_gradient_sorts_its_groups_and_spills_nothing(built, tmp_path):
    def gradient(x, g, sizes):
        return gm.ragged_dot_general(x, g, sizes, Form.DEPTH.dimension_numbers)

    lower_for_hopper(gradient, spec(65536, 2048), spec(65536, 1024), spec(64, dtype="int32"))
    sort, product = built
    assert sort.symbol == "gpumem_sort_groups"
    assert product.symbol.endswith("_ragged_depth_balanced")
    assert len(re.findall(r"HGMMA.*gsb0", disassembled(product.cubin, tmp_path).sass)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "gather"), [("sm_90a", "LDGSTS"), ("sm_100a", "GATHER4")])
def test_an_expert_layer_gathers_in_its_loads(arch, gather, built, tmp_path):
    def layer(x, w_gate, w_up, w_down, factor, sizes, token):
        scaled = lambda gate: jax.nn.silu(gate) * factor[:, None]  # noqa: E731
        hidden = gm.gated_ragged_dot(x, w_gate, w_up, sizes, activation=scaled, lhs_indices=token)
        return gm.summed_ragged_dot(hidden, w_down, sizes, token, len(x))

    x, w, w_down = spec(4096, 1024), spec(64, 1024, 512), spec(64, 512, 1024)
    routing = spec(32768, dtype=F32), spec(64, dtype="int32"), spec(32768, dtype="int32")
    with gm.options(arch=arch, implementation="cuda"):
        traced = jax.jit(with_gradients(layer, 5)).trace(x, x, w, w, w_down, *routing)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.gather" not in text
    gemms = [kernel for kernel in built if "gemm" in kernel.symbol]
    gathering = [gather in disassembled(kernel.cubin, tmp_path).sass for kernel in gemms]
    # The gate, three weight gradients and the hidden rows' gradient; and the two that are summed.
    assert (gathering.count(True), gathering.count(False)) == (5, 2)
