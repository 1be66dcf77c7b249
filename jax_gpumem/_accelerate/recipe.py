"""How to make a large array, or one device's block of it, from positions and smaller arrays."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.shardings import sharded_like, varying_like, with_partitions
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting import terms
from jax_gpumem._rewriting.candidate import declining_if_unshardable
from jax_gpumem._rewriting.indices import Element, Index, new_axis, rearranged, variables_of
from jax_gpumem._rewriting.reading import Reader, is_plain
from jax_gpumem._rewriting.terms import Term


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    index: Index
    formula: Term
    """For the element at `index`."""
    leaves: list[Term]
    ingredients: list[Value]
    """The array for each leaf. It has the large one's axes, some of them with a size of 1."""
    preparation: list[Step]

    def specs_of_ingredients(self, spec: PartitionSpec) -> list[PartitionSpec]:
        """Those that split them as `spec` splits the large array."""
        return [PartitionSpec(*_where_it_varies(spec, x.aval.shape)) for x in self.ingredients]

    def make(self, ingredients: Sequence[Any], aval: Any, spec: PartitionSpec | None) -> jax.Array:
        """Gives an array of that type. Within a `shard_map`, `spec` says which block it is."""
        given = dict(zip(self.leaves, ingredients, strict=True))
        mesh_axes = dict(enumerate(spec.partitions if spec else ()))
        for axis, digits in enumerate(self.index):
            if (position := terms.position(digits)) in self.formula.leaves:
                shape = [size if i == axis else 1 for i, size in enumerate(aval.shape)]
                given[position] = lax.broadcasted_iota(terms.INT32, shape, axis)
                if names := mesh_axes.get(axis):
                    given[position] += lax.axis_index(names) * aval.shape[axis]
        array = jnp.broadcast_to(terms.evaluate(self.formula, given), aval.shape)
        array = lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
        return varying_like(sharded_like(array, aval), aval)


def recipe_for(large: Value, user: Step, program: Program) -> Recipe | None:
    """None unless elementwise steps and views make it from smaller arrays."""
    if not is_plain(large) or (spec := large.aval.sharding.spec).reduced or spec.unreduced:
        return None
    reader, index = Reader(), tuple(map(new_axis, large.aval.shape))
    formula = _in_whole_positions(reader.read(Element(large, index)), index)
    leaves = [x for x in terms.in_order(formula) if x.op == terms.ELEMENT]
    if any(_bytes(x) >= large.aval.size * large.aval.dtype.itemsize for x in leaves):
        return None

    def prepare(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(arrays, leaves, strict=True)
        return [_sharded_along(rearranged(x, y.detail.at, index), large.aval) for x, y in pairs]

    sources = [x.detail.value for x in leaves]
    try:
        with declining_if_unshardable(sources):
            steps, ingredients = program.expansion(user, prepare, sources)
    except Obstacle:
        return None
    checks = map(program.unused_copy, reader.checked_steps)
    return Recipe(index, formula, leaves, ingredients, [*checks, *steps])


def _in_whole_positions(formula: Term, index: Index) -> Term:
    """A reshape may have split an axis, and so its position into digits."""
    whole = {axis[0].variable: terms.position(axis) for axis in index if axis}

    def replacement(term: Term) -> Term | None:
        if term.op != terms.POSITION:
            return None
        variable = term.detail.variable
        return terms.digit_of(term.detail, whole[variable], variable.size)

    return terms.substituted(formula, replacement)


def _bytes(leaf: Term) -> int:
    """Those of its ingredient."""
    return math.prod(x.size for x in variables_of(leaf.digits)) * leaf.dtype.itemsize


def _sharded_along(array: jax.Array, large: Any) -> jax.Array:
    names = _where_it_varies(large.sharding.spec, array.shape)
    sharding = with_partitions(large.sharding, names)
    return sharded_like(array, large.update(shape=array.shape, sharding=sharding))


def _where_it_varies(spec: PartitionSpec, shape: Sequence[int]) -> list[Any]:
    return [None if size == 1 else x for x, size in zip(spec.partitions, shape, strict=False)]
