"""`accelerate` makes no device send more than before. `sweep.py` tries many more programs."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from tests.helpers import needs_cuda_tools
from tests.sharding.programs import BOTH, LAYOUTS
from tests.sharding.sweep import OPS, Op, Program, measure, random_programs
from tests.sharding.traffic import bytes_sent

pytestmark = needs_cuda_tools
ROWS, COLUMNS = P(BOTH), P(None, BOTH)


def gate(name, **keywords):
    layout = LAYOUTS[name]
    return Program("gate", (layout.lhs, layout.rhs, layout.rhs, layout.out), **keywords)


KEEP_THEIR_KERNELS = {
    "data parallel": gate("data"),
    "FSDP and tensor parallel": gate("FSDP, column"),
    "row parallel, Explicit": gate("FSDP, row", explicit=True),
    "embedding by columns": Program("embedding", (COLUMNS, ROWS, ROWS)),
    "embedding by rows": Program("embedding", (ROWS, ROWS, ROWS)),
    "embedding by both": Program("embedding", (P("y", "x"), P("x"), P("x"))),
    "embedding, sequence parallel": Program("embedding", (P("y"), P(*BOTH), P(*BOTH)), size=1),
    "embedding, data parallel": Program("embedding", (P(), P("x"), P("x")), mesh="4", size=1),
    "experts": Program("ragged", (P(), ROWS, P(), P())),
    "norm, by batch and tokens": Program("norm", (P(*BOTH), P(), P(*BOTH))),
    "convolution by batch": Program("convolution", (ROWS, P(), ROWS)),
}
LEFT_TO_XLA = {
    "a norm of sharded rows": Program("norm", (P("x", None, "y"), P("y"), P("x", None, "y"))),
    "a sharded image": Program("convolution", (P("x", "y"), P(), P("x", "y"))),
    "no two arrays agree": Program("matmul", (P("x"), P("y"), P("x")), gradient=False),
    "no two agree, Explicit": Program("matmul", (P("x"), P("y"), P("x")), explicit=True),
    "a constraint follows": Program(
        "matmul", (ROWS, P(None, "y"), P(None, "y")), size=1, constrained=True
    ),
    "a gradient of XLA's product": Program(
        "batched", (P(), P("y", "x"), P("y", None, "x")), size=2
    ),
    "a gradient of a product that yielded": Program(
        "gate", (P("x", "y"), ROWS, P("x", "y"), P(None, "y")), size=2
    ),
    # XLA would abort if one of the two products were ours.
    "a gate's weights disagree": Program(
        "gate", (ROWS, P(None, "x"), P(None, "y"), P("x", "y")), gradient=False, explicit=True
    ),
    "sharded group sizes": Program("ragged", (P("x"), ROWS, P("x"), P()), explicit=True, size=1),
    "indices unlike their rows": Program("segment_sum", (P(None, "x"), P("x"), P("y", "x"))),
    "rows that stay partly split": Program("take", (P("y", "x"), P("y"), P("y", None, "x"))),
    "rows finer than the table": Program("add", (P(), COLUMNS, P(), P()), explicit=True),
    "a table that is returned whole": Program("add", (P("y"), P("y", "x"), ROWS, P()), size=1),
    "a table's gradient that is": Program("embedding", (P(), ROWS, P("y", None, "x")), size=1),
    "labels finer than logits": Program("pick", (P(), ROWS, ROWS), explicit=True),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", KEEP_THEIR_KERNELS)
def test_the_usual_layouts_run_kernels_and_send_no_more(name):
    plain, ours = (measure(KEEP_THEIR_KERNELS[name], *x) for x in ((), [gm.accelerate]))
    assert ours.kernels >= 2
    assert 0 < ours.sent.total() <= plain.sent.total()
    if KEEP_THEIR_KERNELS[name].op != "convolution":  # One of its gradients has no kernel.
        assert not re.search(r" (dot|scatter)\(|cublas", ours.text)


@pytest.mark.sweep
@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_xla_keeps_an_op_where_it_may_send_less(name):
    plain, ours = (measure(LEFT_TO_XLA[name], *x) for x in ((), [gm.accelerate]))
    assert (ours.kernels, ours.sent) == (0, plain.sent)


@pytest.mark.slow
@pytest.mark.parametrize(("images", "is_product"), [(ROWS, True), (P("x", "y"), False)])
def test_patches_are_a_product_only_where_that_sends_no_more(monkeypatch, images, is_product):
    def embed(_, x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (16, 16), "VALID", dimension_numbers=numbers)

    sizes = {"n": 64, "h": 224, "i": 3, "o": 768, "r": 16, "y": 14}
    monkeypatch.setitem(OPS, "patches", Op(embed, "nhhi,rrio->nyyo", [sizes]))
    program = Program("patches", (images, P(), images))
    plain, ours = (measure(program, *x) for x in ((), [gm.accelerate]))
    assert (not re.search(r" convolution\(|cudnn\$conv", ours.text)) == is_product
    assert ours.sent.total() <= plain.sent.total()


class Pair(NamedTuple):
    """Two products of `view(x)`. The second stays XLA's."""

    axes: str
    specs: tuple[P, ...]
    second_spec: P
    view: Callable = lambda x: x
    first: Callable = jnp.matmul
    second: Callable = jnp.matmul

    def __call__(self, out, x, w, narrow):
        x = self.view(x)
        wide = self.first(x, w, out_sharding=out)
        other = self.second(x, narrow, out_sharding=out and self.second_spec)
        other = other if out else lax.with_sharding_constraint(other, self.second_spec)
        return wide * other.max(-1, keepdims=True)


BY_TOKENS = P(None, "y"), P(None, "y"), P(*BOTH)
SHARE_A_GATHER = {
    "transposed": Pair("km,kn,ke->mn", (ROWS, *[COLUMNS] * 3), P(), jnp.transpose),
    "both transposed": Pair(
        "km,nk,ke->mn",
        (COLUMNS, P("y"), *BY_TOKENS[1:]),
        P("x"),
        first=lambda x, w, out_sharding: x.T @ w.T,
        second=functools.partial(jnp.einsum, "km,ke->me"),
    ),
    "stacked": Pair(
        "bmk,bkn,bkn->bmn",
        (P(*BOTH), P("x", None, "y"), P("x"), P("x", None, "y")),
        P("y", None, "x"),
    ),
    # XLA would abort if it were handed the move that the kernel made.
    "Explicit": Pair("mk,kn,ke->mn", (ROWS, *BY_TOKENS), P(*BOTH)),
    "Explicit, transposed": Pair("km,kn,ke->mn", (COLUMNS, *BY_TOKENS), P(*BOTH), jnp.transpose),
    "Explicit, left alone": Pair(
        "mk,kn,ke->mn",
        (ROWS, *BY_TOKENS),
        P(*BOTH),
        second=functools.partial(jnp.matmul, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X3),
    ),
}


@pytest.mark.parametrize("name", SHARE_A_GATHER)
def test_a_later_product_of_xla_s_gathers_nothing_again(monkeypatch, name):
    pair, sizes = SHARE_A_GATHER[name], {"b": 4, "m": 8192, "k": 4096, "n": 8192, "e": 4}
    monkeypatch.setitem(OPS, name, Op(pair, pair.axes, [sizes]))
    program = Program(name, pair.specs, gradient=False, explicit="Explicit" in name)
    plain, ours = measure(program), measure(program, gm.accelerate)
    assert ours.kernels == (name != "stacked")
    assert 0 < ours.sent.total() <= plain.sent.total()


def test_a_transposed_product_is_rounded_before_a_constraint_moves_it(monkeypatch):
    def rounded(_, x, w):
        """Operands of two dtypes take no epilogue."""
        numbers = ((2,), (1,)), ((0,), (0,))
        precision = lax.DotAlgorithmPreset.BF16_BF16_F32
        wide = lax.dot_general(x.astype(jnp.float32), w, numbers, precision, jnp.float32)
        return wide.swapaxes(0, 1).astype(x.dtype)

    monkeypatch.setitem(OPS, "rounded", Op(rounded, "bmk,bkn->mbn", OPS["batched"].sizes))
    program = Program("rounded", (P("x"), P("x"), P()), gradient=False, constrained=True)
    assert measure(program, gm.accelerate).sent.total() <= measure(program).sent.total()


def test_a_ragged_gradient_is_made_as_it_is_wanted():
    program = Program("ragged", (P(), ROWS, ROWS, ROWS), explicit=True, size=1)
    ours = measure(program, gm.accelerate)
    assert ours.kernels == 4  # One sorts the groups for the weights' gradient.
    assert ours.sent.total() <= measure(program).sent.total()


def test_a_cross_entropy_s_gradient_is_a_select_on_sharded_logits():
    program = Program("pick", (P("x", "y"), P("x"), P("x")))
    plain, ours = measure(program), measure(program, gm.accelerate)
    assert " scatter(" in plain.text
    assert " scatter(" not in ours.text
    assert ours.sent.total() <= plain.sent.total()


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_a_random_layout_sends_no_more(op):
    (program,) = random_programs(op, count=1, seed=0)
    assert measure(program, gm.accelerate).sent.total() <= measure(program).sent.total()


@pytest.mark.parametrize(
    ("kind", "groups", "expected"),
    [
        ("all-gather", "{{0,1,2,3}}", 48),
        ("all-reduce", "[2,2]<=[4]", 64),
        ("reduce-scatter", "mesh['x'=2,'y'=2] {'x','y'}", 192),
        ("all-to-all", "mesh['x'=4] {'x':(1)2}", 32),
    ],
)
def test_the_count_of_bytes_follows_the_size_of_the_group(kind, groups, expected):
    line = f"a = bf16[4,8]{{1,0}} {kind}(b), replica_groups={groups}, dimensions={{0}}"
    assert bytes_sent(line) == {kind: expected}


def test_the_count_of_bytes_follows_the_rounds_of_a_loop():
    send = "a = bf16[4,8]{1,0} collective-permute(b)"
    loop = "c = (s32[]) while(d), condition=test, body=round"
    text = (
        f"round {{\n{send}\n}}\n\ntest {{\ne = s32[] constant(3)\n}}\n\nmain {{\n{loop}\n{send}\n}}"
    )
    assert bytes_sent(text) == {"collective-permute": 4 * 64}
