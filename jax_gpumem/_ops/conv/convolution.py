"""A convolution, as a relation between three arrays of which any two give the third."""

import dataclasses
from typing import Any

from jax import lax

from jax_gpumem._core.contraction import Side


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The arguments of `lax.conv_general_dilated` that place its window, in canonical form.

    From the input (`Side.LHS`) and the filter (`Side.RHS`) it makes the output. From the output's
    cotangent and either of those, it makes the other's gradient.
    """

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int

    @classmethod
    def of(cls, params: dict[str, Any]) -> "Convolution":
        """From the parameters of JAX's own primitive."""
        return cls(*(params[field.name] for field in dataclasses.fields(cls)))


def operand_sides(result: Side) -> list[Side]:
    return [side for side in Side if side is not result]
