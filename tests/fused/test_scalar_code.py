"""The generated code runs on the host, where libm stands in for CUDA's built-ins."""

import functools
import itertools
import math
import os
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax

from jax_gpumem._cuda import resources
from jax_gpumem._cuda.compiler import compile_uncached
from jax_gpumem._epilogue.expression import (
    CONSTANT,
    DTYPES,
    FLOATS,
    OPERAND,
    OPERATIONS,
    PRODUCT,
    Expression,
    Node,
)
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._gemm.cuda.scalar_code import function_source
from tests.cuda_tools import disassembled
from tests.helpers import needs_cuda_tools, spec

pytestmark = [
    pytest.mark.slow,
    needs_cuda_tools,
    pytest.mark.xdist_group("scalar_code"),  # They share what is compiled.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about NaN and overflow.
]

F32, BF16, F16 = FLOATS
BOOL, I32, U32 = map(np.dtype, ("bool", "int32", "uint32"))
INTEGERS = tuple(x for x in DTYPES if x.kind in "iu")
NUMBERS = (*FLOATS, *INTEGERS)
TINY = np.finfo(F32).tiny
ELEMENTS = 4096
HEADER = '#include "gemm/scalar_math.cuh"\nusing namespace gpumem;\n'

APPROXIMATE = (
    "acos acosh asin asinh atan atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1 lgamma log "
    "log1p log2 logistic rsqrt sin sinh tan tanh"
)
COMPARISONS = "eq ge gt le lt ne"


def signatures():
    """Each operation, as its name, its result's dtype, its arguments' and its numbers."""
    for names, arity, dtypes in (
        (f"{APPROXIMATE} ceil floor sqrt", 1, FLOATS),
        ("atan2 nextafter pow", 2, FLOATS),
        ("abs", 1, [x for x in NUMBERS if x.kind != "u"]),
        ("neg sign square", 1, NUMBERS),
        ("add div mul rem sub", 2, NUMBERS),
        ("max min", 2, DTYPES),
        ("clamp", 3, DTYPES),
        ("not", 1, (BOOL, *INTEGERS)),
        ("and or xor", 2, (BOOL, *INTEGERS)),
        ("clz population_count", 1, INTEGERS),
        ("shift_left shift_right_arithmetic shift_right_logical", 2, INTEGERS),
    ):
        yield from ((op, x, (x,) * arity, ()) for op in names.split() for x in dtypes)
    for x in DTYPES:
        yield from ((op, BOOL, (x, x), ()) for op in COMPARISONS.split())
        yield from (("convert_element_type", y, (x,), ()) for y in DTYPES)
        yield "select_n", x, (BOOL, x, x), ()
        yield "select_n", x, (I32, x, x, x), ()
    for x, y in itertools.permutations(NUMBERS, 2):
        if x.itemsize == y.itemsize:
            yield "bitcast_convert_type", y, (x,), ()
    for x in NUMBERS:
        exponents = (0, 3, 70, -1, -6) if x in FLOATS else (0, 3, 70)
        yield from (("integer_pow", x, (x,), (y,)) for y in exponents)
    for x in FLOATS:
        yield "is_finite", BOOL, (x,), ()
        yield "pow", x, (x, I32), ()
        yield from (("round", x, (x,), (int(y),)) for y in lax.RoundingMethod)
        yield from (("reduce_precision", x, (x,), y) for y in ((8, 7), (5, 10), (4, 3), (2, 0)))
    yield "select_n", F32, (BOOL, F32), ()
    yield "mul", F32, (BF16, BF16), ()


SIGNATURES = tuple(signatures())


@np.errstate(over="ignore", invalid="ignore")
def samples(dtype, seed):
    """Seeds 0 and 1 begin with every pair of edge cases."""
    rng = np.random.default_rng(seed)
    if dtype == BOOL:
        return rng.random(ELEMENTS) < 0.5
    bits = rng.integers(0, 2**32, ELEMENTS).astype(f"u{dtype.itemsize}").view(dtype)
    if dtype in FLOATS:
        info = jnp.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, 128, 256, 2**15, 2**16, 2**31, 2**32]
        edges = np.array([*edges, info.tiny, info.eps, info.max, np.inf, np.nan], F32)
        ordinary = rng.normal(size=ELEMENTS) * rng.choice([0.5, 4], ELEMENTS)
    else:
        edges = np.array([0, 1, 2, 7, 8, 15, 16, 31, 32, 33, 127, 128, 2**15, 2**31 - 1, 2**31])
        ordinary = rng.integers(-9, 34, ELEMENTS)
    edges = np.concatenate([edges, -edges]).astype(dtype)
    values = np.where(rng.random(ELEMENTS) < 0.3, bits, ordinary.astype(dtype))
    values[: edges.size**2] = np.meshgrid(edges, edges)[seed % 2].ravel()
    return values if seed < 2 else rng.permutation(values)


def revealing(nodes):
    """An expression with every node as a result. Integers go as the bits of a float."""
    extended, results = list(nodes), []
    for i, node in enumerate(nodes):
        if node.dtype not in FLOATS:
            extended.append(Node("convert_element_type", U32, (i,)))
            extended.append(Node("bitcast_convert_type", F32, (len(extended) - 1,)))
        results.append(i if node.dtype in FLOATS else len(extended) - 1)
    return Expression(tuple(extended), tuple(results), 2)


# Four operands of each dtype, and two products.
OPERANDS = tuple(samples(dtype, seed) for dtype in DTYPES for seed in range(4))
PRODUCTS = (samples(F32, 4), samples(F32, 5))
INPUTS = (
    *(Node(OPERAND, x.dtype, numbers=(i,)) for i, x in enumerate(OPERANDS)),
    *(Node(PRODUCT, F32, numbers=(i,)) for i in range(2)),
)


def alone(signature):
    op, dtype, arguments, numbers = signature
    operands = tuple(4 * DTYPES.index(x) + i for i, x in enumerate(arguments))
    return Node(op, dtype, operands, numbers)


EVERY_OPERATION = (*INPUTS, *map(alone, SIGNATURES))


def run_on_host(folder, expression, products, operands=()):
    """The results, a row each."""
    columns = [x.view(f"u{x.itemsize}").astype(U32) for x in (*products, *operands)]
    source = f"""#include "scalar_stand_ins.h"
        #include <stdio.h>
        {HEADER}{function_source(expression, F32)}
        int main() {{
          struct {{ float products[{len(products)}][2]; u32 operands[{len(operands)}][2]; }} in;
          u32 results[{2 * len(expression.results)}];
          while (fread(&in, sizeof in, 1, stdin) == 1) {{
            Function::apply(in.products, in.operands, results);
            fwrite(results, sizeof results, 1, stdout);
          }}
        }}"""
    checks = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    includes = [f"-I{path}" for path in (Path(__file__).parent, *resources.source_dirs())]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", *checks, *includes]
    subprocess.run(
        [*command, "-xc++", "-", "-o", folder / "run"], input=source.encode(), check=True
    )
    count = len(products[0])
    pairs = np.stack([np.resize(x, (-(-count // 2), 2)) for x in columns], 1)
    printed = subprocess.check_output([folder / "run"], input=pairs.tobytes())
    results = np.frombuffer(printed, F32).reshape(len(pairs), -1, 2)
    return np.hstack(results)[:, :count]


def values_of(nodes, folder):
    values = []
    for node, row in zip(
        nodes, run_on_host(folder, revealing(nodes), PRODUCTS, OPERANDS), strict=True
    ):
        value = (row if node.dtype in FLOATS else row.view(U32)).astype(node.dtype)
        if node.dtype in FLOATS:
            assert np.array_equal(value.astype(F32), row, equal_nan=True), f"{node} is not rounded"
        values.append(value)
    return values


def in_jax(node, arguments):
    op, dtype = node.op, node.dtype
    if op in ("convert_element_type", "bitcast_convert_type"):
        return getattr(lax, op)(*arguments, dtype)
    if op == "mul":
        return lax.mul(*arguments, out_dtype=dtype)
    if op == "round":
        return lax.round(*arguments, lax.RoundingMethod(*node.numbers))
    if is_approximate(node):
        # XLA builds some from several 16-bit operations, where we round once.
        wide = [x.astype(dtype).astype(F32) for x in map(jnp.asarray, arguments)]
        return (jnp.log2 if op == "log2" else getattr(lax, op))(*wide).astype(dtype)
    name = f"bitwise_{op}" if op in ("and", "not", "or", "xor") else op
    return getattr(lax, name)(*arguments, *node.numbers)


def is_approximate(node):
    return node.dtype in FLOATS and node.op in (*APPROXIMATE.split(), "atan2", "pow")


def on_cpu_unoptimized(fn, *args):
    """Hundreds of operations compile in seconds so."""
    options = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
    # The earlier emitters that conftest.py selects cannot clamp booleans, and round NaN otherwise.
    options["xla_backend_extra_options"] = ""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(fn, compiler_options=options)(*args))


def expected_of(nodes, values):
    """JAX gets the arguments that our code had, so that no error grows along a chain."""
    given_values = {OPERAND: OPERANDS, PRODUCT: PRODUCTS}

    # Each use of a value is its own parameter, or XLA would simplify x / x to 1.
    uses = {i: [values[x] for x in node.arguments] for i, node in enumerate(nodes)}
    expected = on_cpu_unoptimized(
        lambda uses: {i: in_jax(nodes[i], x) for i, x in uses.items() if x}, uses
    )
    for i, node in enumerate(nodes):
        if node.op == CONSTANT:
            expected[i] = np.full(ELEMENTS, node.value)
        elif node.op in given_values:
            expected[i] = given_values[node.op][node.numbers[0]]
    return expected


def is_subnormal(x):
    return (x != 0) & (abs(x.astype(np.float64)) < TINY)


def assert_agrees(node, arguments, actual, expected):
    assert actual.dtype == expected.dtype
    x, y = actual.astype(np.float64), expected.astype(np.float64)
    agrees = (x == y) & (np.signbit(x) == np.signbit(y)) | np.isnan(x) & np.isnan(y)
    if is_approximate(node):
        info = jnp.finfo(node.dtype)
        rtol = max(float(info.eps), 1e-5)
        # XLA's lgamma has only an absolute bound near its roots.
        atol = 1e-5 if node.op == "lgamma" else max(float(info.smallest_subnormal), 2 * TINY)
        agrees |= (x != y) & np.isclose(x, y, rtol, atol)
    if node.arguments:  # XLA flushes subnormals on a CPU, and not on a GPU.
        agrees |= np.any([is_subnormal(v) for v in (*arguments, actual)], axis=0)
    if node.op == "integer_pow" and node.numbers[0] < 0:
        agrees |= abs(x) > 1 / TINY  # The reciprocal of a subnormal.
    if node.op == "bitcast_convert_type":  # A NaN's payload may change on the way.
        agrees |= np.isnan(arguments[0].astype(F32))
    wrong = np.flatnonzero(~agrees)[:6]
    assert not wrong.size, f"{node} of {[v[wrong] for v in arguments]}: {x[wrong]} for {y[wrong]}"


def checker(nodes, folder):
    values = values_of(nodes, folder)
    expected = expected_of(nodes, values)
    return lambda i: assert_agrees(
        nodes[i], [values[x] for x in nodes[i].arguments], values[i], expected[i]
    )


@pytest.fixture(scope="module")
def check_operation(tmp_path_factory):
    return checker(EVERY_OPERATION, tmp_path_factory.mktemp("operations"))


@pytest.mark.parametrize("op", sorted(OPERATIONS | {x.op for x in EVERY_OPERATION}))
def test_each_operation_agrees_with_jax_in_each_dtype(op, check_operation):
    indices = [i for i, node in enumerate(EVERY_OPERATION) if node.op == op]
    assert indices
    for i in indices:
        check_operation(i)


@st.composite
def graphs(draw, operations):
    nodes = list(INPUTS)

    def argument(dtype):
        if draw(st.integers(0, 4)) == 4:
            values = OPERANDS[4 * DTYPES.index(dtype)]
            nodes.append(Node.constant(np.array(values[draw(st.integers(0, 79))])))
            return len(nodes) - 1
        return draw(st.sampled_from([i for i, x in enumerate(nodes) if x.dtype == dtype][::-1]))

    for _ in range(operations):
        op, dtype, arguments, numbers = draw(st.sampled_from(SIGNATURES))
        nodes.append(Node(op, dtype, tuple(map(argument, arguments)), numbers))
    return tuple(nodes)


# Each example costs a compilation, so they are few and long. A failure names its node unshrunk.
@settings(max_examples=3, phases=[Phase.generate])
@given(nodes=graphs(60))
def test_random_expressions_agree_with_jax(nodes, tmp_path_factory):
    check = checker(nodes, tmp_path_factory.mktemp("random"))
    for i in range(len(nodes)):
        check(i)


DENSE_SAMPLES = np.concatenate(
    [np.arange(0, 2**32, 40009).astype(U32).view(F32), np.linspace(-11, 11, 200001, dtype=F32)]
)


def test_our_own_approximations_are_within_a_few_ulp(tmp_path):
    x = DENSE_SAMPLES
    bounds = {
        "erfc": (np.vectorize(math.erfc), 8),
        "log1p": (np.log1p, 2),
        "logistic": (lambda x: 1 / (1 + np.exp(-x)), 3 + 1.3 * np.maximum(-x, 0)),
    }
    nodes = (Node(PRODUCT, F32, numbers=(0,)), *(Node(op, F32, (0,)) for op in bounds))
    results = run_on_host(tmp_path, Expression(nodes, (1, 2, 3), 1), [x])
    for actual, (op, (exact, ulp)) in zip(results, bounds.items(), strict=True):
        expected = exact(x.astype(np.float64))
        error = abs(actual - expected) / np.spacing(abs(expected).astype(F32))
        same = (actual == expected) | np.isnan(actual) & np.isnan(expected)
        flushed = (op == "logistic") & (expected < TINY) & (actual == 0)
        assert ((error <= ulp) | same | flushed).all(), op


@pytest.mark.parametrize(
    ("fn", "is_short"),
    [
        (jax.nn.gelu, True),
        (lambda x: jax.jvp(jax.nn.gelu, (x,), (jnp.ones_like(x),)), True),
        (jnp.tanh, False),
        (lambda x: 1e-9 + jnp.tanh(x), False),
        (lambda x: (1 + jnp.tanh(x), x * jnp.tanh(x)), False),
        (lambda x: 1 + 1e9 * jnp.tanh(x), False),
        (lambda x: x + x * jnp.tanh(x), False),
        (lambda x: jnp.tanh(x) + jnp.tanh(x), False),
    ],
)
def test_tanh_is_shortened_only_where_small_values_are_lost_anyway(fn, is_short):
    source = function_source(expression_of(fn), F32)
    assert ("fast_tanh" in source, "tanhf" in source) == (is_short, not is_short)


def test_the_short_tanh_is_within_three_ulp_of_one(tmp_path):
    (actual,) = run_on_host(tmp_path, expression_of(lambda x: 1 + jnp.tanh(x)), [DENSE_SAMPLES])
    exact = 1 + np.tanh(DENSE_SAMPLES.astype(np.float64))
    np.testing.assert_allclose(actual, exact, rtol=0, atol=3 * 2.0**-23)


ACTIVATIONS = {
    name: getattr(jax.nn, name)
    for kind in (
        "celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log1mexp log_sigmoid",
        "mish relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid",
        "squareplus tanh",
    )
    for name in kind.split()
} | {"exact_gelu": functools.partial(jax.nn.gelu, approximate=False)}


def with_derivative(activation):
    def both(x):
        y, pull_back = jax.vjp(activation, x)
        return y, *pull_back(jnp.ones_like(y))

    return both


def expression_of(fn):
    return extract(jax.make_jaxpr(fn)(spec(8, 8, dtype=F32)), products=1).expression


def side_by_side(expressions):
    nodes, results = [], []
    for expression in expressions:
        start = len(nodes)
        for node in expression.nodes:
            nodes.append(node._replace(arguments=tuple(start + x for x in node.arguments)))
        results += [start + x for x in expression.results]
    return Expression(tuple(nodes), tuple(results), 1)


def test_activations_and_their_derivatives_agree_with_jax(tmp_path):
    functions = [with_derivative(x) for x in ACTIVATIONS.values()]
    x = PRODUCTS[0][~is_subnormal(PRODUCTS[0])]
    actual = run_on_host(tmp_path, side_by_side(map(expression_of, functions)), [x])
    expected = on_cpu_unoptimized(lambda x: [fn(x) for fn in functions], x)
    for name, ours, theirs in zip(
        ACTIVATIONS, actual.reshape(-1, 2, x.size), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=name)


def compiled(expression, arch):
    source = f"""{HEADER}{function_source(expression, F32)}
        extern "C" __global__ void apply(float (*products)[2], u32 (*operands)[2], u32* out) {{
          Function::apply(products, operands, out);
        }}"""
    return compile_uncached("scalar", source, arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_operation_compiles_without_a_warning(arch):
    result = compiled(revealing(EVERY_OPERATION), arch)
    assert result.cubin
    assert not result.log


def test_activations_and_their_derivatives_need_no_branch(tmp_path):
    expression = side_by_side(expression_of(with_derivative(x)) for x in ACTIVATIONS.values())
    sass = disassembled(compiled(expression, "sm_90a").cubin, tmp_path).sass
    before_the_end = sass[: sass.rindex("EXIT")]
    assert "MUFU.EX2" in before_the_end
    assert not re.search(r"\b(BRA|CALL)\b", before_the_end)
