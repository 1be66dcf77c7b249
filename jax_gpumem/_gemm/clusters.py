"""How many clusters a card can run at once."""

from jax_gpumem._card import Card

# A cluster lies within one GPC. These are an H100's, in SMs. Its other 8 SMs take only pairs.
_GPCS = 8, 16, 16, 16, 16, 16, 18, 18
_SMS = 132


def clusters_that_fit(card: Card, size: int, ctas_per_sm: int = 1) -> int:
    """On a card with another number of SMs, it is an estimate."""
    groups = _GPCS if size > 2 else (_SMS,)
    return max(1, sum(x * ctas_per_sm // size for x in groups) * card.sm_count // _SMS)
