"""A GEMM kernel as an op would build it."""

import dataclasses
import re

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._core.contraction import Contraction, Side
from jax_gpumem._cuda import compiler
from jax_gpumem._epilogue.extraction import extract
from jax_gpumem._gemm.arrangement import arrange
from jax_gpumem._gemm.cuda import plan
from jax_gpumem._gemm.fusion import Fusion, operand_stack
from jax_gpumem._ops.ragged import cuda as ragged
from jax_gpumem._ops.ragged import planner as ragged_planner
from jax_gpumem._ops.ragged.forms import Form
from tests.helpers import BF16, F32


def arranged(text="mk,kn->mn", dtype=BF16, result=None, sizes=()):
    """`sizes` are by letter, and 256 if not given."""
    labels = (tuple(map(ord, letters)) for letters in re.split(",|->", text))
    extents = {ord(letter): dict(sizes).get(letter, 256) for letter in text}
    return arrange(Contraction(*labels), extents, np.dtype(dtype), np.dtype(result or dtype))


def gate(product, up):
    return product + 2 * up


def gate_and_residual(product, up, residual):
    return gate(product, up) + residual


def row_scales(product, of_rows, of_columns):
    return product * of_rows * of_columns


def planned(
    text="mk,kn->mn", dtype=BF16, result=None, arch="sm_100a", sizes=(), epilogue=None, **fields
):
    """Other keywords make the config. An `epilogue` is one of the functions above.

    A ragged product's `text` is its form's, with `t` for a gathered operand's rows. Among its
    `sizes`, "terms" counts the products that it adds.
    """
    config, card = gm.GemmConfig(**fields), Card.from_arch(arch)
    if "g" in text:
        problem = _ragged(text, np.dtype(dtype), np.dtype(result or dtype), dict(sizes))
        return ragged.plan(problem, config, card, _fusion(problem, epilogue))
    problem = arranged(text, dtype, result, sizes)
    return plan(problem, config, card, _fusion(problem, epilogue))


def _ragged(text, dtype, result, sizes):
    gathered = next((Side(i) for i, x in enumerate(text.split(",")) if "t" in x), None)
    extents = {letter: sizes.get(letter, 256) for letter in f"r{text}" if letter.isalpha()}
    form = Form(text.replace("t", "r"))
    problem = ragged_planner.arrange(form, extents, dtype, result, gathered=gathered)
    return dataclasses.replace(problem, terms=sizes.get("terms", 1))


def _fusion(problem, epilogue):
    if epilogue is None:
        return None
    if epilogue is row_scales:
        vectors = (operand_stack(problem, x.labels, np.dtype(F32)) for x in (problem.m, problem.n))
        jaxpr = jax.make_jaxpr(epilogue)(*np.zeros(3, F32))
        return Fusion(extract(jaxpr, products=1).expression, tuple(vectors))
    matrices = (problem.c,) * (epilogue.__code__.co_argcount - 2)
    elements = np.float32(0), np.float32(0), *(np.zeros((), x.dtype) for x in matrices)
    return Fusion(extract(jax.make_jaxpr(epilogue)(*elements), products=2).expression, matrices)


def compiled(gemm):
    return compiler.compile_uncached(gemm.name, gemm.source(), gemm.card.arch)
