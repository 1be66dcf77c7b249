"""What `None` picks on Hopper, and what the kernels are given."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_gpumem as gm
from tests.attention.checks import ours, with_gradients
from tests.helpers import F32, launches_in, lower_for_hopper, needs_cuda_tools, spec

pytestmark = needs_cuda_tools


def arrays(head_size=16, **dtype):
    return [spec(1, 64, 2, head_size, **dtype)] * 3


def explained(function, *types):
    with gm.options(arch="sm_90a"):
        return gm.explain(function, *types)


@pytest.mark.parametrize(
    ("keywords", "types", "reason"),
    [
        ({}, arrays(dtype=F32), "the dtype is float32"),
        ({}, arrays(20), "the head size is 20"),
        ({"score_fn": lambda x, *_: jax.lax.digamma(x)}, arrays(), "digamma"),
    ],
)
def test_what_the_kernels_refuse_goes_to_xla_or_raises_at_the_call(keywords, types, reason):
    (entry,) = explained(functools.partial(ours(None), **keywords), *types)
    assert (entry.implementation, reason in entry.reason) == ("xla", True)
    with pytest.raises(gm.UnsupportedError, match=reason):
        jax.eval_shape(functools.partial(ours("cuda"), **keywords), *types)


@pytest.mark.parametrize(
    ("bias", "note"),
    [(spec(64, 64), "the gradient of every score"), (spec(64), "XLA makes another pass")],
)
def test_a_bias_costs_the_backward_pass_nothing_unless_it_has_a_gradient(bias, note):
    def loss(*xs):
        return ours(None)(*xs).sum()

    for wanted in (0, 3), 0:
        forward, backward = explained(jax.grad(loss, wanted), *arrays(), bias)
        assert forward.implementation == backward.implementation == "cuda"
        assert (note in backward.reason) == (wanted == (0, 3))


@pytest.mark.slow
def test_arrays_with_their_heads_first_are_read_where_they_lie():
    def attend(*stored):
        return ours(None)(*(jnp.swapaxes(x, 1, 2) for x in stored)).swapaxes(1, 2)

    text = lower_for_hopper(with_gradients(attend), *[spec(1, 2, 64, 16)] * 3)
    launches = [line for line in text.splitlines() if launches_in(line)]
    assert sum("1x2x64x16xbf16" in x for x in launches) == 3
    assert not any("1x64x2x16xbf16" in x for x in launches)
