"""Instances of the attention kernels."""

from jax_gpumem._card import Card


def sources(card: Card) -> list[str]:
    return []
