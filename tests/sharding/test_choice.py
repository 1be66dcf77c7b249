"""What is wrapped, what `explain` says of it, and what stays with XLA."""

import concurrent.futures
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from tests.helpers import F32, assert_same, integers, launches_in, needs_cuda_tools, spec
from tests.helpers import lower_for_hopper as lowered
from tests.sharding.programs import AUTO, EXPLICIT, LAYOUTS, mesh_of, typed
from tests.simulator.in_jax import pretend_to_have

pytestmark = needs_cuda_tools
on_each_mesh = pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def operands(types, layout="FSDP, column", size=4096, dtype=jnp.bfloat16):
    shardings = (NamedSharding(mesh_of(types), x) for x in LAYOUTS[layout][:2])
    return [spec(size, size, dtype=dtype).update(sharding=x) for x in shardings]


def explained(function, types, *args, **keywords):
    with jax.set_mesh(mesh_of(types)), gm.options(arch="sm_90a"):
        return gm.explain(function, *operands(types, *args, **keywords))


def keys_in(text):
    return re.findall(r'jax_gpumem.key = "(\w+)"', text)


@on_each_mesh
def test_what_xla_would_run_on_any_shards_is_not_wrapped(types):
    def products(large, tiny, whole_numbers):
        by_name = gm.gated_matmul(*large, large[1], implementation="xla")
        return by_name, gm.matmul(*tiny), gm.fused_matmul(*tiny, jnp.sin), gm.matmul(*whole_numbers)

    arrays = operands(types), operands(types, size=64), operands(types, dtype=jnp.int32)
    with jax.set_mesh(mesh_of(types)):
        for_cpu = jax.jit(gm.matmul).lower(*arrays[0]).as_text()
        for text, count in (lowered(products, *arrays), 5), (for_cpu, 1):
            assert text.count("stablehlo.dot_general") == count
            assert "custom_call" not in text
            assert "manual_computation" not in text


def test_explain_shows_the_shards_on_explicit_axes():
    entries = explained(jax.grad(lambda x, w: (gm.matmul(x, w) ** 2).sum(), (0, 1)), EXPLICIT)
    assert [x.implementation for x in entries] == ["cuda"] * 3
    assert entries[0].signature.endswith("[2048,4096] bfloat16[4096,2048] -> bfloat16[2048,2048]")
    assert entries[0].reason.endswith("the shapes are one device's")


def test_the_choice_is_made_for_the_shards():
    (small,) = explained(gm.matmul, EXPLICIT, "data", size=2048)
    with gm.options(arch="sm_90a"):
        (whole,) = gm.explain(gm.matmul, spec(2048, 2048), spec(2048, 2048))
    assert (whole.implementation, small.implementation) == ("cuda", "xla")


def test_shards_that_end_within_a_block_are_left_to_xla():
    by_blocks, by_rows = (
        explained(lambda x, _, block=block: gm.quantize(x, block), EXPLICIT, "row")[0]
        for block in ((1, 128), (1, None))
    )
    assert (by_blocks.implementation, by_rows.implementation) == ("cuda", "xla")
    assert by_rows.reason == "the kernel needs an axis whole that is sharded"


def test_explain_says_when_the_shardings_leave_an_op_to_xla():
    def gathered(x, w):
        return gm.matmul(x, w, out_sharding=P())

    (entry,) = explained(gathered, EXPLICIT, "column")
    assert entry.implementation == "xla"
    assert entry.reason.startswith("the arrays' shardings disagree")


def test_explain_says_when_the_epilogue_follows_a_sum():
    gate = lambda x, w: gm.gated_matmul(x, w, w + 1, out_sharding=typed(P()))  # noqa: E731
    (entry,) = explained(gate, EXPLICIT, "row")
    assert entry.reason.startswith("XLA runs the epilogue, because devices share the sum")
    assert "bfloat16[4096,1024] bfloat16[1024,4096] -> float32" in entry.signature


def test_explain_says_what_it_cannot_know_on_auto_axes():
    (entry,) = explained(lambda x, w: gm.fused_matmul(x, w, jnp.tanh), AUTO)
    assert (entry.op, entry.implementation) == ("fused_matmul", "cuda")
    assert "is decided again for the shards that XLA picks" in entry.reason


@pytest.mark.parametrize(
    ("types", "implementation", "launches"),
    [(AUTO, None, 0), (AUTO, "cuda", 1), (EXPLICIT, None, 1)],
)
def test_export(types, implementation, launches):
    function = jax.jit(functools.partial(gm.matmul, implementation=implementation))
    platforms = ["cuda"] if implementation else ["cuda", "cpu"]
    export = jax.export.export(
        function, platforms=platforms, disabled_checks=gm.EXPORT_DISABLED_CHECKS
    )
    with jax.set_mesh(mesh_of(types)), gm.options(arch="sm_90a"):
        exported = jax.export.deserialize(export(*operands(types)).serialize())
    assert exported.nr_devices == 4
    assert launches_in(exported.mlir_module()) == launches


def test_export_with_a_symbolic_batch_on_explicit_axes():
    x, w = operands(EXPLICIT)
    x = x.update(shape=jax.export.symbolic_shape("16 * b, 4096"))
    function = jax.jit(functools.partial(gm.matmul, implementation="cuda"))
    export = jax.export.export(
        function, platforms=["cuda"], disabled_checks=gm.EXPORT_DISABLED_CHECKS
    )
    with jax.set_mesh(mesh_of(EXPLICIT)), gm.options(arch="sm_90a"):
        text = export(x, w).mlir_module()
    assert launches_in(text) == 1
    assert "tensor<?x2048xbf16>" in text


def test_the_key_of_a_callback_tells_what_it_would_build(monkeypatch):
    """JAX's persistent cache would otherwise hand one of these programs another's code."""

    def key(epilogue=jnp.tanh, transpose=lambda w: w, **keywords):
        function = lambda x, w: gm.fused_matmul(x, transpose(w), epilogue, **keywords)  # noqa: E731
        (found,) = keys_in(lowered(function, *operands(AUTO)))
        return found

    keys = [key(), key(jnp.sin), key(transpose=jnp.transpose), key(config=gm.GemmConfig())]
    assert key() == keys[0]
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "1000")
    assert len({*keys, key()}) == 5


def test_the_callback_needs_neither_the_options_nor_the_thread(launched):
    x, w = integers((8, 16), F32, 1), integers((16, 32), F32, 2)
    arrays = jax.device_put((x, w), NamedSharding(mesh_of(AUTO), P("x")))
    with gm.options(implementation="cuda"):
        program = jax.jit(lambda x, w: gm.matmul(x, w)).lower(*arrays)
    assert launched == []
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert_same(thread.submit(program.compile).result()(*arrays), x @ w)
    assert launched == [[(4, 16), (16, 32)]]


def test_a_named_kernel_that_cannot_run_is_refused_before_the_callback():
    with gm.options(arch="sm_75"), pytest.raises(gm.UnsupportedError, match="sm_75"):
        jax.jit(functools.partial(gm.matmul, implementation="cuda")).trace(*operands(AUTO)).lower(
            lowering_platforms=("cuda",)
        )


def test_an_error_in_the_callback_keeps_its_message(monkeypatch):
    pretend_to_have(monkeypatch, Card(HOPPER))
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "soon")
    program = jax.jit(lambda x, w: gm.matmul(x, w)).lower(*operands(AUTO))
    with pytest.raises(jax.errors.JaxRuntimeError, match="must be a positive whole number"):
        program.compile()
