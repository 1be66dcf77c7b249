from hypothesis import strategies as st

from jax_gpumem._core.contraction import Contraction


@st.composite
def contractions(draw, sizes):
    """A contraction with up to two axes of each kind, in any order, and each label's size."""
    labels = iter(range(8))
    batch, m, n, k = ([next(labels) for _ in range(draw(st.integers(0, 2)))] for _ in range(4))
    lhs, rhs, out = (
        tuple(draw(st.permutations(axes))) for axes in (batch + m + k, batch + n + k, batch + m + n)
    )
    return Contraction(lhs, rhs, out), {x: draw(st.sampled_from(sizes)) for x in batch + m + n + k}
