"""The decoders, by the chapters of the PTX manual. Importing a module registers its own."""

from jax_gpumem._simulator.instructions import (  # noqa: F401
    async_copies,
    atomics,
    barriers,
    bits,
    bulk_copies,
    collectives,
    comparisons,
    control,
    conversions,
    floats,
    hints,
    integers,
    loads,
    matrices,
    mbarriers,
    moves,
    tensor_copies,
    wgmma,
    wmma,
)
