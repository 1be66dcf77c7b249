"""Instances of the kernels that move data."""

from jax_gpumem._card import Card

_TEMPLATES = """
namespace gpumem::kernels {
using Rows = SortedRows<ReduceOp::MIN, BFloat16, float, 8, 32, 128>;
template struct Copy<Mover<16, 256, 2>>;
template struct Permute<Mover<2, 256, 8>, 3>;
template struct Take<Mover<16, 256, 2>, int>;
template class Transpose<u16, 128, 8, 8, 2, 256>;
template struct FindSegments<u16, 128>;
template struct FoldNodes<Rows, u32>;
template struct FoldSegments<Rows, true>;
template class BulkScatter<ReduceOp::ADD, Dtype::F32, float, int, 16400>;
}
"""


def sources(card: Card) -> list[str]:
    return [_TEMPLATES]
