"""Instances of the attention kernels: forward, paged decoding, and those of the gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._ops.attention.cuda import planner
from jax_gpumem._ops.attention.cuda.backward import BackwardKernels
from jax_gpumem._ops.attention.cuda.forward import ForwardKernel
from jax_gpumem._ops.attention.problem import Pages, Problem
from jax_gpumem._ops.attention.scoring import Scoring


def sources(card: Card) -> list[str]:
    if card.has_tmem:
        return []
    bias = jax.ShapeDtypeStruct((1, 1, 256, 256), np.float32)
    problem = Problem(
        batch=1,
        queries=256,
        keys=256,
        heads=4,
        key_heads=2,
        head_size=64,
        dtype=np.dtype(jnp.bfloat16),
        scoring=Scoring.trace(
            1, [bias], lambda x, i, j, b: jnp.tanh(x + b), lambda i, j, b: j <= i
        ),
        operands=(bias,),
    )
    paged = dataclasses.replace(problem, queries=1, keys=4096, pages=Pages(count=16, size=16))
    forward = [ForwardKernel(x, planner.plan_forward(x, card), card) for x in (problem, paged)]
    backward = BackwardKernels(problem, planner.plan_backward(problem, card, True), card, True)
    entries = [x.entry_point() for x in forward] + [x.entry_point() for x in backward.kernels]
    # Each defines this name, and all are compiled as one file.
    return [
        entry.source().replace("GeneratedScoring", f"GeneratedScoring{i}")
        for i, entry in enumerate([*entries, backward.statistics_entry_point()])
    ]
