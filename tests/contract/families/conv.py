"""The contract suite's convolution."""

from jax import lax

import jax_gpumem as gm
from tests.contract.op import LINEAR, Op, both, signs

OPS = [
    Op(
        "conv_general_dilated",
        signs((2, 5, 8), (2, 8, 8)),
        *both(
            gm.conv_general_dilated,
            lax.conv_general_dilated,
            (1,),
            "SAME",
            dimension_numbers=("NWC", "WIO", "NWC"),
        ),
        LINEAR,
    )
]
