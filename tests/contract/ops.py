"""The table of ops. Each family must list its own `OPS` in a file of `families/`."""

from jax_gpumem._core.op import modules_by_family

OPS = {op.name: op for x in modules_by_family("tests.contract.families.{}") for op in x.OPS}
