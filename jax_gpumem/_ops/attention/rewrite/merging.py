"""Our op has one axis each of batch, tokens and heads, where a program may have several.

To merge a sharded axis into an outer one, XLA gathers it. On Auto mesh axes any axis may be
sharded, so only axes that the program itself has held as one are safe to merge.
"""

from collections.abc import Iterator

from jax_gpumem._core.graph import Value
from jax_gpumem._core.shardings import may_be_split_by_xla
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.attention.rewrite.binding import Attention
from jax_gpumem._rewriting import views
from jax_gpumem._rewriting.indices import Axis, Element, digits_of, merged, new_axis, split_like
from jax_gpumem._rewriting.kinds import is_elementwise
from jax_gpumem._rewriting.reading import is_plain

_NAMES = "batch axes", "axes of tokens", "axes of heads", "axes of features"
# With elementwise steps, these are what a rotary embedding or a norm of each head is made of.
_KEEP_AXES = "concatenate", "slice", "split"


def check_nothing_is_gathered(attention: Attention, query: Element, key: Element) -> None:
    """`query` and `key` are the operands of the first product."""
    arrays = attention.query, attention.key, attention.value, attention.result
    if not any(may_be_split_by_xla(x.element.value.aval) for x in arrays):
        return
    needed = [(query, name, axis) for name, axis in zip(_NAMES, attention.query.axes, strict=True)]
    for operand, name, axis in (*needed, (key, _NAMES[1], attention.key.axes[1])):
        if len(axis) > 1 and not any(_holds_as_one(x, axis) for x in _forms(operand, axis)):
            raise Obstacle(f"it has several {name}, and Auto mesh axes may shard any of them")


def _holds_as_one(element: Element, digits: Axis) -> bool:
    """Whether the digits lie side by side in one of its axes, in this order."""
    wanted = split_like(merged(digits), element.digits)
    axes = (split_like(merged(axis), wanted) for axis in element.at)
    return any(axis[i : i + len(wanted)] == wanted for axis in axes for i in range(len(axis)))


def _forms(element: Element, digits: Axis) -> Iterator[Element]:
    """The element, and those that it is made of for as long as the digits can be followed."""
    pending, seen = [element], set[Value]()
    while pending:
        if (last := pending.pop()).value not in seen:
            seen.add(last.value)
            yield last
            pending += _sources(last, digits)


def _sources(element: Element, digits: Axis) -> Iterator[Element]:
    step, shape = element.value.step, element.value.aval.shape
    if step is None or not all(map(is_plain, step.arguments)):
        return
    if earlier := views.viewed(element):
        yield earlier
    elif step.name in _KEEP_AXES or is_elementwise(step.equation):
        for value in (x for x in step.arguments if x.aval.ndim == len(shape)):
            axes = zip(element.at, shape, value.aval.shape, strict=True)
            index = tuple(axis if old == new else new_axis(new) for axis, old, new in axes)
            if all(any(map(x.overlaps, digits_of(index))) for x in digits):
                yield Element(value, index)
