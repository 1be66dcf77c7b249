"""Our convolution in the place of JAX's own."""

import functools

from jax_gpumem._core.contraction import DEFAULT_PRECISION, Side
from jax_gpumem._core.graph import Step
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.conv.axes import conv_axes
from jax_gpumem._ops.conv.convolution import Convolution
from jax_gpumem._ops.conv.primitive import convolve
from jax_gpumem._rewriting.candidate import NUMERICS, Candidate
from jax_gpumem._rewriting.rewrite import Pattern, Rewrite


def _convolution(candidate: Candidate) -> list[Step]:
    step, follower = candidate.step, candidate.follower
    geometry, (out,) = Convolution.of(step.params), step.results
    candidate.check_parameters(*vars(geometry), "out_sharding", *NUMERICS)
    if candidate.must_gain and follower and follower.name == "add":
        raise Obstacle("cuDNN can add what follows within its own kernel")
    function = functools.partial(
        convolve,
        convolution=geometry,
        result=Side.OUT,
        shape=out.aval.shape,
        request=candidate.request,
        precision=step.params["precision"] or DEFAULT_PRECISION,
        preferred_element_type=step.params["preferred_element_type"],
        out_sharding=step.params["out_sharding"],
    )
    return candidate.steps_of(function)


def _axes(step: Step) -> Factors:
    shape = step.results[0].aval.shape
    return conv_axes(convolution=Convolution.of(step.params), result=Side.OUT, shape=shape)


REWRITES = (Rewrite(Pattern("conv_general_dilated"), "conv_general_dilated", _convolution, _axes),)
