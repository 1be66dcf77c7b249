"""An op that has no namesake in JAX names itself, the argument and the rule in its errors."""

import jax
import numpy as np
import pytest

import jax_gpumem as gm

X, IDS = np.ones((4, 8), np.float32), np.int32([0, 1, 1, 0])
GOOD = {
    gm.summed_ragged_dot: {
        "lhs": X,
        "rhs": np.ones((2, 8, 3), np.float32),
        "group_sizes": np.int32([2, 2]),
        "segment_ids": IDS,
        "num_segments": 2,
    },
    gm.scatter_reduce: {"operand": X, "indices": IDS, "updates": X, "op": "add"},
    gm.segment_sum: {"data": X, "segment_ids": IDS, "num_segments": 2},
    gm.quantize: {"x": X, "block_shape": (1, 4)},
}


@pytest.mark.parametrize(
    ("op", "name", "value", "rule"),
    [
        *((gm.summed_ragged_dot, "num_segments", x, "static integer") for x in (None, 2.0, "2")),
        (gm.summed_ragged_dot, "num_segments", -1, "at least 0"),
        (gm.summed_ragged_dot, "lhs", None, "an array"),
        (gm.summed_ragged_dot, "group_sizes", 1.5, "integers"),
        (gm.summed_ragged_dot, "preferred_element_type", "wide", "a dtype"),
        (gm.scatter_reduce, "updates", "1", "an array"),
        (gm.scatter_reduce, "updates", X.T, "must broadcast"),
        (gm.scatter_reduce, "operand", 1.5, "with rows"),
        (gm.scatter_reduce, "op", None, "one of"),
    ],
)
def test_a_bad_value(op, name, value, rule):
    with pytest.raises((TypeError, ValueError), match=f"{op.__name__}(?=.*{name})(?=.*{rule})"):
        op(**GOOD[op] | {name: value})


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (gm.summed_ragged_dot, "num_segments"),
        (gm.segment_sum, "bucket_size"),
        (gm.quantize, "block_shape"),
    ],
)
def test_a_traced_value_where_a_static_one_is_needed(op, name):
    traced = np.int32([1, 4]) if name == "block_shape" else 2
    with pytest.raises(TypeError, match=f"{op.__name__} needs a static.* {name}"):
        jax.jit(lambda x: op(**GOOD[op] | {name: x}))(traced)
