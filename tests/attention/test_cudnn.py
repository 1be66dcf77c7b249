"""What goes to cuDNN, and that it then gives JAX's values."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem import _jax_private
from jax_gpumem._card import AMPERE, Card
from jax_gpumem._ops.attention.bands import Band, band_of_scoring
from jax_gpumem._ops.attention.scoring import Scoring
from tests.attention.checks import (
    assert_close,
    check,
    in_float64,
    inputs,
    normal,
    ours,
    run,
    with_gradients,
)
from tests.helpers import BF16, F32, needs_cuda_tools, spec
from tests.simulator.in_jax import pretend_to_have

JAX = jax.nn.dot_product_attention
S = 76
SQUARE = inputs(BF16, t=S, s=S, h=64)
TAKEN = {
    "no mask": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "a window": {"local_window_size": (9, 0)},
    "lengths": {"key_value_seq_lengths": np.int32([0, 2**31 - 1])},
    "causal with lengths": {
        "is_causal": True,
        "key_value_seq_lengths": np.int32([-3, 40]),
        "query_seq_lengths": np.int32([S + 1, 50]),
    },
}


@pytest.fixture
def on_ampere(monkeypatch):
    """JAX's own call to cuDNN can then be lowered, with neither a card nor the library."""
    monkeypatch.setattr(_jax_private.cudnn_attention(), "check_cudnn_version", lambda: 91900)
    with gm.options(arch="sm_80"):
        yield


@pytest.fixture
def imitated(monkeypatch):
    """In cuDNN's place, a function that gives NaN wherever cuDNN promises nothing."""

    def attend(q, k, v, *, q_seqlen, kv_seqlen, scale, mask_type, sliding_window_length, **_):
        assert ("PADDING" in mask_type.name) == (kv_seqlen is not None) == (q_seqlen is not None)
        out, logs = JAX(
            *(x.astype(F32) for x in (q, k, v)),
            scale=scale,
            is_causal="CAUSAL" in mask_type.name,
            key_value_seq_lengths=kv_seqlen,
            local_window_size=sliding_window_length and (sliding_window_length - 1, S),
            return_residual=True,
        )
        if kv_seqlen is not None:
            is_valid = (kv_seqlen > 0) & (kv_seqlen <= k.shape[1])
            out = jnp.where(is_valid[:, None, None, None], out, np.nan)
        return out.astype(q.dtype), logs.swapaxes(1, 2)

    kinds = _jax_private.cudnn_attention().MaskType
    library = types.SimpleNamespace(dot_product_attention=attend, MaskType=kinds)
    monkeypatch.setattr(_jax_private, "cudnn_attention", lambda: library)
    pretend_to_have(monkeypatch, Card(AMPERE))


def check_all_results(keywords):
    def use(attend, *arrays):
        return attend(*arrays, **keywords)

    check(use, JAX, "cudnn", *SQUARE)
    _, logs = run(functools.partial(ours("cudnn"), return_residual=True, **keywords), *SQUARE)
    _, expected = in_float64(functools.partial(JAX, return_residual=True, **keywords), *SQUARE)
    assert_close(np.maximum(logs, -20), np.maximum(expected, -20))


@pytest.mark.slow
@pytest.mark.usefixtures("imitated", "on_the_cpu")
@pytest.mark.parametrize("name", ["a window", "lengths", "causal with lengths"])
def test_the_arguments_that_it_is_given_make_the_values_of_jax(name):
    check_all_results(TAKEN[name])


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", TAKEN.values(), ids=TAKEN)
def test_on_the_card(keywords):
    check_all_results(keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 3, S])
def test_it_gives_the_same_bits_on_every_run(queries):
    arrays = inputs(BF16, b=16, t=queries, s=2048, n=8, k=2, h=128)
    keywords = {"key_value_seq_lengths": np.arange(16, dtype=np.int32) * 131}
    attend = jax.jit(functools.partial(ours("cudnn"), **keywords))
    first = attend(*arrays)
    assert_close(first, in_float64(functools.partial(JAX, **keywords), *arrays))
    assert all((attend(*arrays) == first).all() for _ in range(5))


@pytest.mark.usefixtures("on_ampere")
@pytest.mark.parametrize(("implementation", "backward"), [(None, "xla"), ("cudnn", "cudnn")])
def test_gradients_go_to_it_only_by_name(implementation, backward):
    function = with_gradients(
        functools.partial(ours(implementation), **TAKEN["causal with lengths"])
    )
    assert [x.implementation for x in gm.explain(function, *SQUARE)] == ["cudnn", backward]
    text = jax.jit(function).trace(*SQUARE).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax" in text
    assert ("__cudnn$fmhaSoftmaxBackward" in text) == (backward == "cudnn")


@pytest.mark.usefixtures("on_ampere")
@pytest.mark.parametrize(
    ("keywords", "sizes", "reason"),
    [
        ({}, {"dtype": F32}, "needs bfloat16 or float16"),
        ({}, {"h": 136}, "a multiple of 8 up to 128"),
        ({}, {"s": 1}, "more than one key"),
        ({"bias": normal(S)}, {}, "no bias, soft cap or sinks"),
        ({"sinks": 0.0}, {}, "no bias, soft cap or sinks"),
        ({"scale": -1.0}, {}, "positive scale"),
        ({"mask": normal(S) > 0}, {}, "only for causal masks"),
        ({"is_causal": True}, {"t": 9}, "main diagonal of a square"),
        ({"local_window_size": (4, 1)}, {}, "main diagonal of a square"),
        ({"local_window_size": (4, S)}, {}, "a window only with a causal mask"),
        (TAKEN["a window"] | TAKEN["lengths"], {}, "without keys' lengths"),
        ({"mask_fn": lambda b, h, i, j: j < h}, {}, "one length for each sequence"),
    ],
)
def test_what_it_might_get_wrong_stays_with_xla(keywords, sizes, reason):
    arrays = inputs(**{"dtype": BF16, "t": S, "s": S} | sizes)
    (entry,) = gm.explain(functools.partial(ours(None), **keywords), *arrays)
    assert entry.implementation == "xla"
    assert reason in entry.reason
    with pytest.raises(gm.UnsupportedError, match=f'implementation="cudnn": .*{reason}'):
        gm.explain(functools.partial(ours("cudnn"), **keywords), *arrays)


@pytest.mark.usefixtures("on_ampere")
def test_a_single_query_goes_to_it_only_by_name():
    arrays = inputs(BF16, t=1, s=S)
    (entry,) = gm.explain(ours(None), *arrays)
    assert (entry.implementation, "vary from run to run" in entry.reason) == ("xla", True)
    assert [x.implementation for x in gm.explain(ours("cudnn"), *arrays)] == ["cudnn"]


@needs_cuda_tools
@pytest.mark.usefixtures("on_ampere")
def test_on_hopper_it_takes_only_a_long_forward_pass_with_no_mask_and_no_gradient():
    def chosen(function, tokens):
        with gm.options(arch="sm_90a"):
            return [x.implementation for x in gm.explain(function, *[spec(1, tokens, 1, 8)] * 3)]

    assert chosen(ours(None), 2048) == ["cudnn"]
    assert chosen(ours(None), 1024) == ["cuda"]
    assert chosen(functools.partial(ours(None), is_causal=True), 2048) == ["cuda"]
    assert chosen(with_gradients(ours(None)), 2048) == ["cuda", "cuda"]


@pytest.mark.usefixtures("on_ampere")
def test_odd_lengths_have_no_gradients():
    with pytest.raises(gm.UnsupportedError, match="even numbers of queries and keys"):
        gm.explain(with_gradients(ours("cudnn")), *inputs(BF16, s=75))


@pytest.mark.usefixtures("on_ampere")
def test_an_export_needs_no_cudnn():
    exported = jax.export.export(jax.jit(ours(None)), platforms=["cuda"])(*SQUARE)
    assert "__cudnn" not in exported.mlir_module()


@pytest.mark.usefixtures("on_ampere")
def test_without_the_library_the_default_is_xla(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(_jax_private.cudnn_attention(), "check_cudnn_version", missing)
    (entry,) = gm.explain(ours(None), *inputs(BF16, s=12))  # No other test has traced these.
    assert (entry.implementation, "not detected" in entry.reason) == ("xla", True)


@pytest.mark.parametrize(
    ("mask", "band"),
    [
        (lambda i, j, n: (i + 1 > j) & (j >= i - 4) & (i < j + 3), Band(-2, 0)),
        (lambda i, j, n: (j <= n) & True, Band(lengths=0, extra=1)),
        (lambda i, j, n: (i >= j) | (j < 3), None),
        (lambda i, j, n: j + j <= i, None),
        (lambda i, j, n: i < n, None),
        (lambda i, j, n: i <= j + (2**31 - 1), None),
        (lambda i, j, n: i.astype(np.int8) >= j.astype(np.int8), None),
    ],
)
def test_a_band_is_recognised_however_it_is_written(mask, band):
    assert band_of_scoring(Scoring.trace(1, [spec(dtype=np.int32)], mask=mask)) == band
