"""Makes one product of the three that project an attention's queries, keys and values.

Weights that are cast on the way are copied anyway, so it costs nothing to put them side by side.
The kernels read the three from one array and write their gradients into one, so the backward pass
has two products in place of six.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax

from jax_gpumem._core.graph import Step, Value
from jax_gpumem._errors import Obstacle
from jax_gpumem._rewriting import boxes, heads, kinds, views
from jax_gpumem._rewriting.candidate import Candidate
from jax_gpumem._rewriting.kinds import Storage
from jax_gpumem._rewriting.merging import Merge
from jax_gpumem._rewriting.reading import is_plain

# With fewer, XLA can cast the weights as it multiplies, and then copies nothing.
_FEWEST_TOKENS = 1024


class _Projection(NamedTuple):
    product: Step
    bias: Value | None
    result: Value
    """It includes the bias."""
    has_norm: bool = False

    @property
    def weights(self) -> Value:
        return self.product.arguments[1]

    @property
    def axes(self) -> tuple[int, int]:
        """The first axis of the features: in the weights, and in the result."""
        (_, summed), _ = self.product.params["dimension_numbers"]
        free = [axis for axis in range(self.weights.aval.ndim) if axis not in summed]
        return free[0], self.result.aval.ndim - len(free)


def find(step: Step, storage: Storage) -> list[Value] | None:
    return [] if _projections(step, storage) else None


def replace(candidate: Candidate) -> list[Step] | None:
    projections = _projections(candidate.step, candidate.storage)
    first = projections[0]
    steps = [step for x in projections for step in (x.product, x.result.step) if step]
    arguments = [first.product.arguments[0], *_parameters(projections)]
    merge = Merge(candidate, first.product, steps, arguments, [x.result for x in projections])
    in_weights, in_result = first.axes
    tokens = math.prod(first.result.aval.shape[:in_result])
    if not merge.is_allowed(pays_on_hopper=tokens >= _FEWEST_TOKENS):
        return None

    def function(x: jax.Array, *rest: jax.Array) -> Sequence[jax.Array]:
        weights, biases = rest[:3], rest[3:]
        (whole,) = first.product.bind(x, lax.concatenate(weights, in_weights))
        if biases:
            whole += lax.concatenate(biases, in_result)
        return lax.split(whole, [w.shape[in_weights] for w in weights], in_result)

    return [*merge.steps_of(function), candidate.step]


def _projections(attention: Step, storage: Storage) -> list[_Projection]:
    """All three, or none."""
    found = [x for value in attention.arguments[:3] if (x := _projection_of(value, storage))]
    products = {x.product for x in found}
    if len(products) < 3 or len({*map(_all_but_the_width, found)}) > 1:
        return []
    if any(x.has_norm for x in found) and not _norms_join_the_product(attention, found):
        return []
    return found if kinds.can_precede(_parameters(found), products) else []


def _norms_join_the_product(attention: Step, projections: Sequence[_Projection]) -> bool:
    """If not, a norm has a kernel of its own only while its product stays apart."""
    try:
        sections = [
            heads.section_of(
                value, x.product.results[0], math.prod(x.result.aval.shape[x.axes[1] :])
            )
            for value, x in zip(attention.arguments, projections, strict=False)
        ]
        formula = heads.shared_formula(sections)
    except Obstacle:
        return False
    # Merged, weights with no tangent get one of zeros, which an infinite slope would make NaN.
    return all(x.formula for x in sections[:2]) and not formula.has_bare_root


def _parameters(projections: Sequence[_Projection]) -> list[Value]:
    return [*(x.weights for x in projections), *(x.bias for x in projections if x.bias)]


def _all_but_the_width(projection: _Projection) -> object:
    product, shape = projection.product, [*projection.weights.aval.shape]
    del shape[projection.axes[0]]
    settings = product.equation.ctx, *sorted(product.params.items())
    return kinds.origin(product.arguments[0]), *shape, projection.bias is None, *settings


def _projection_of(value: Value, storage: Storage) -> _Projection | None:
    """Only views, a norm or a rotary embedding may follow it. Other work could lose its kernel."""
    try:
        readings = boxes.read(value) if is_plain(value) else []
    except Obstacle:
        return None
    sources = {x.step for reading in readings for x, _ in reading.sources if x.step}
    products = [x for x in sources if x.name == "dot_general" and _is_a_layer(x, value)]
    if len(products) != 1:
        return None
    projection = _with_bias(products[0], storage)
    steps = {step for reading in readings for step in reading.steps}
    between = heads.steps_between(projection.result, value)
    if any(x.name == "reduce_sum" for x in between - steps):
        projection, steps = projection._replace(has_norm=True), between
    later = _following(projection.result, steps, storage)
    values = [projection.result, *(x for step in later for x in step.results)]
    uses = (storage.users[x] for x in values if x is not value)
    is_private = steps.issuperset(itertools.chain(*uses)) and storage.outputs.isdisjoint(values)
    is_taken = projection.has_norm or len(readings) == 2 or all(map(views.is_view, later))
    return projection if is_private and is_taken else None


def _following(value: Value, steps: set[Step], storage: Storage) -> set[Step]:
    found, pending = set[Step](), [value]
    while pending:
        users = steps.intersection(storage.users[pending.pop()]) - found
        found |= users
        pending += (x for step in users for x in step.results)
    return found


def _is_a_layer(product: Step, projected: Value) -> bool:
    """Whether its right operand is 16-bit weights that were cast from a wider dtype."""
    (x, weights), (result,) = product.arguments, product.results
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    cast = kinds.behind(weights, "pvary", "reshape", "transpose")
    return (
        result.aval.size == projected.aval.size
        and not (batch or product.function or product.params["out_sharding"])
        and 0 < len(summed) < min(x.aval.ndim, weights.aval.ndim)
        and x.aval.dtype == weights.aval.dtype == result.aval.dtype
        and cast.name == "convert_element_type"
        and cast.arguments[0].aval.dtype.itemsize > weights.aval.dtype.itemsize == 2
    )


def _with_bias(product: Step, storage: Storage) -> _Projection:
    plain = _Projection(product, None, product.results[0])
    user, shape, rows = storage.only_user(plain.result), plain.result.aval.shape, plain.axes[1]
    if user is None or user.name != "add":
        return plain
    biases = [x for x in user.arguments if x is not plain.result]
    is_bias = [x.aval.shape for x in biases] == [(1,) * rows + shape[rows:]]
    return _Projection(product, biases[0], user.results[0]) if is_bias else plain
