"""placeholder"""

from jax_gpumem._cuda import hopper_tiling
from jax_gpumem._cuda.config import GemmConfig


def choose_config(problem, card):
    return hopper_tiling.with_stages(GemmConfig())


def why_xla_is_faster(problem, card):
    return None
