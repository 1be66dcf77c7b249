"""Replaces JAX's convolution with ours."""

import functools

from jax_gpumem._core.contraction import Side
from jax_gpumem._core.graph import Step
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.conv.axes import conv_axes
from jax_gpumem._ops.conv.primitive import Convolution, convolve_like
from jax_gpumem._rewriting.candidate import NUMERICS, Candidate
from jax_gpumem._rewriting.rewrite import Pattern, Rewrite


def _convolution(candidate: Candidate) -> list[Step]:
    step, follower = candidate.step, candidate.follower
    geometry, (out,) = Convolution.of(step.params), step.results
    candidate.check_parameters(*vars(geometry), "out_sharding", *NUMERICS)
    if candidate.must_gain and follower and follower.name == "add":
        raise Obstacle("cuDNN can add what follows within its own kernel")
    function = functools.partial(convolve_like, step.params, out.aval.shape, candidate.request)
    return candidate.steps_of(function)


def _axes(step: Step) -> Factors:
    shape = step.results[0].aval.shape
    return conv_axes(convolution=Convolution.of(step.params), result=Side.OUT, shape=shape)


REWRITES = (Rewrite(Pattern("conv_general_dilated"), "conv_general_dilated", _convolution, _axes),)
