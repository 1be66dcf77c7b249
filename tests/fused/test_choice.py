"""What runs a fused product, what is refused, and what is built for each card."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._gemm.cuda import plan
from jax_gpumem._gemm.fusion import Fusion
from tests.cuda_tools import disassembled
from tests.gemm_kernels import arranged
from tests.helpers import F32, absent_card, launches_in, lower_for_hopper, needs_cuda_tools, spec

pytestmark = needs_cuda_tools

X, W, BIAS, RESIDUAL = spec(4096, 768), spec(768, 3072), spec(3072), spec(4096, 3072)


def layer(x, w, bias, residual, **options):
    return gm.fused_matmul(x, w, lambda acc: jax.nn.gelu(acc + bias) + residual, **options)


def explained(fn, *arguments, arch="sm_90a", implementation=None):
    with gm.options(arch=arch, implementation=implementation):
        return gm.explain(fn, *arguments)


def test_the_default_fuses_where_that_gains_or_it_is_given_a_config():
    (entry,) = explained(layer, X, W, BIAS, RESIDUAL)
    assert (entry.implementation, entry.reason[:8]) == ("cuda", "measured")
    small = spec(8, 8), spec(8, 8), spec(8), spec(8, 8)
    (entry,) = explained(layer, *small)
    assert re.match("XLA runs the epilogue, because .* this small", entry.reason)
    configured = functools.partial(layer, config=gm.GemmConfig())
    assert explained(configured, *small)[0].reason == "a config was given"


def test_a_function_with_branches_is_called_and_is_fused_only_by_name(built):
    def fn(x, w):
        return gm.fused_matmul(
            x, w, lambda acc: functools.reduce(lambda y, _: jnp.sin(y), range(8), acc)
        )

    assert "too few warps to be quick at sin" in explained(fn, X, W)[0].reason
    with gm.options(implementation="cuda"):
        lower_for_hopper(fn, X, W)
    (kernel,) = built
    # A copy of the function for each element would be over ten times as long.
    assert kernel.ptx.count(";") < 10_000


def long(acc):
    return functools.reduce(lambda x, _: jnp.sin(x), range(1500), acc)


REFUSED = {
    "reduce_prod to the product": lambda acc: acc.prod(0),
    "reduce_sum to the product": lambda acc: (acc > 0).sum(0),
    "9 reductions, and a kernel takes 8": lambda acc: [(acc + i).max(0) for i in range(9)],
    "transpose to the product": lambda acc: acc + acc.T,
    "broadcast_in_dim to the product": lambda acc: jnp.broadcast_to(acc, (2, *acc.shape)),
    "digamma to the product": jax.scipy.special.digamma,
    "with complex64": lambda acc: jnp.abs(acc + 1j),
    r"returns shape \(\)": lambda acc: 1.0,
    "side effects": lambda acc: jax.debug.print("{}", acc) or acc,
    "1500 operations, and a kernel takes 128": long,
    "5 results, and a kernel takes 4": lambda acc: [acc + i for i in range(5)],
}


@pytest.mark.parametrize(("cause", "epilogue"), REFUSED.items(), ids=REFUSED)
def test_an_epilogue_that_no_kernel_takes_is_named(cause, epilogue):
    def fn(x):
        return gm.fused_matmul(x, x, epilogue)

    square = spec(4096, 4096)
    with pytest.raises(gm.UnsupportedError, match=cause):
        explained(fn, square, implementation="cuda")
    # One has no use for the product, and JAX cannot lower the other for an absent card.
    if not re.search("shape|effects", cause):
        (entry,) = explained(fn, square)
        assert entry.implementation == "cuda"
        assert re.match(f"XLA runs the epilogue, because .*{cause}", entry.reason)


def test_a_training_step_saves_one_array_and_multiplies_in_bfloat16():
    def step(*arguments, wrap=lambda f: f):
        loss = lambda *xs: (wrap(layer)(*xs).astype(F32) ** 2).sum()  # noqa: E731
        return jax.grad(loss, (0, 1, 2, 3))(*arguments)

    def results(fn):
        entries = explained(fn, X, W, BIAS, RESIDUAL, implementation="cuda")
        assert not any("float32" in x.signature or "XLA" in x.reason for x in entries)
        return [len(x.signature.split("-> ")[1].split()) for x in entries]

    assert results(step) == [2, 1, 1]
    assert results(functools.partial(step, wrap=jax.checkpoint)) == [1, 1, 1, 1]


def test_the_forward_pass_is_one_launch_with_no_temporary():
    def fn(x, w, scale, residual):
        def epilogue(acc):
            return jnp.where(jnp.tri(1024, 3072, dtype=bool), acc * scale[:, None], residual)

        return gm.fused_matmul(x, w.T, epilogue, implementation="cuda")

    shapes = spec(4, 1024, 768), spec(3072, 768), spec(4, 3072), spec(4, 1024, 3072)
    assert launches_in(lower_for_hopper(fn, *shapes)) == 1
    on_card = jax.NamedSharding(jax.sharding.Mesh([absent_card(9)], "x"), jax.P())
    with gm.options(arch="sm_90a"):
        compiled = jax.jit(fn, in_shardings=on_card).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 1024  # The two index vectors.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "mma"), [("sm_90a", "HGMMA"), ("sm_100a", "UTCHMMA.2CTA"), ("sm_80", "HMMA")]
)
def test_the_planned_kernels_spill_nothing(arch, mma, built, tmp_path):
    def fn(x, w, bias, residual):
        return layer(x, w, bias, residual), jax.jvp(gm.gated_matmul, (x, w, -w), (x, w, w))[0]

    with gm.options(arch=arch, implementation="cuda"):
        jax.jit(fn).trace(X, W, BIAS, RESIDUAL).lower(lowering_platforms=("cuda",))
    assert len(built) == (3 if arch == "sm_80" else 2)
    for kernel in built:
        assert mma in disassembled(kernel.cubin, tmp_path).sass
    loads = len(
        re.findall(r"cp\.async\.bulk\.tensor\S*mbarrier::complete_tx::bytes ", built[0].ptx)
    )
    assert (loads > 0) == (arch != "sm_80")


@pytest.mark.parametrize(
    ("epilogue", "is_simple"),
    [(lambda p, total, s: total + s * p, True), (lambda p, total, s: total + jnp.tanh(p), False)],
)
def test_accumulating_finds_registers_in_the_widest_ping_pong(epilogue, is_simple):
    def fn(x, w, total, scale):
        keywords = {"donate": 0, "preferred_element_type": F32, "implementation": "cuda"}
        return gm.fused_matmul(x, w, epilogue, total, scale, **keywords)

    arguments = spec(16384, 4096), spec(4096, 768), spec(16384, 768, dtype=F32), spec(dtype=F32)
    (entry,) = explained(fn, *arguments)
    assert (entry.config.ping_pong and entry.config.tile_n == 192) == is_simple
    with gm.options(arch="sm_90a"):
        (kernel,) = gm.inspect_kernels(fn, *arguments)
    assert kernel.spill_store_bytes == 0


def test_a_shallow_product_gets_a_tile_with_room_for_its_residual():
    problem = arranged(sizes={"m": 8192, "n": 4096, "k": 1024})
    jaxpr = jax.make_jaxpr(jnp.add)(spec(dtype=F32), spec())
    fusion = Fusion(extract(jaxpr, products=1).expression, (problem.c,))
    assert plan(problem, None, Card.from_arch("sm_90a"), fusion).tma_operands == 1


@pytest.mark.parametrize(("rows", "cluster_n"), [(16384, 2), (512, 1)])
def test_tiles_share_their_loads_in_a_long_product(rows, cluster_n):
    arguments = spec(rows, 768), W, BIAS, spec(rows, 3072)
    (entry,) = explained(layer, *arguments, implementation="cuda")
    assert (entry.config.ping_pong, entry.config.cluster_n) == (True, cluster_n)
