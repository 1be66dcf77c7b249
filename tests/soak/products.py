"""What the random cases of several kinds of product share."""

PERSISTENT = "planned", "persistent", "persistent", "ping_pong"


def _bias_and_relu(xp, acc, row, column, matrix):
    return [xp.maximum(acc + row, 0)]


def _residual(xp, acc, row, column, matrix):
    return [acc * column + matrix]


def _two_results(xp, acc, row, column, matrix):
    return [xp.where(matrix > 0, acc - column, row), acc + 2 * matrix]


def draw_epilogue(draw, m, n, dtype):
    """A function of `np` or `jnp`, the product and these operands."""
    operands = (draw.integers(shape, dtype) for shape in ((n,), (m, 1), (m, n)))
    return draw.pick(_bias_and_relu, _residual, _two_results), *operands
