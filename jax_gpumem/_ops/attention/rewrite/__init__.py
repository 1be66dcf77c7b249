"""How `accelerate` finds attention. `written_out.py` shows the order of the steps."""

from jax_gpumem._ops.attention.primitive import attention_p
from jax_gpumem._ops.attention.rewrite import cudnn_call, dense_operands, projections, written_out
from jax_gpumem._rewriting.rewrite import EarlyRewrite

_OF_ATTENTION = tuple(
    EarlyRewrite(name, "dot_product_attention", x.find, x.replace)
    for name, x in (
        ("dot_general", written_out),
        ("custom_vjp_call", cudnn_call),
        *((primitive.name, dense_operands) for primitive in dense_operands.PRIMITIVES),
    )
)
_OF_PROJECTIONS = EarlyRewrite(
    attention_p.name, "merged_projections", projections.find, projections.replace, turn=1
)
REWRITES = (*_OF_ATTENTION, _OF_PROJECTIONS)
