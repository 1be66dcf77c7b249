"""Convolutions to test with, and their comparison with JAX's."""

import dataclasses
import functools

import jax
from hypothesis import strategies as st
from jax import lax

import jax_gpumem as gm
from tests.helpers import BF16, F32, assert_same, integers, into_poison, on_cpu

CHANNELS_LAST, CHANNELS_FIRST = ("N*C", "*IO", "N*C"), ("NC*", "OI*", "NC*")
OHWI = "N*C", "O*I", "N*C"


@dataclasses.dataclass(frozen=True)
class Form:
    """In `layout`, a star stands for the spatial axes."""

    image: tuple
    window: tuple
    channels: tuple = (8, 8)
    batch: int = 2
    strides: tuple | None = None
    padding: object = "SAME"
    lhs_dilation: tuple | None = None
    rhs_dilation: tuple | None = None
    layout: tuple = CHANNELS_LAST
    groups: tuple = (1, 1)
    """Of features, and of the batch."""
    dtype: type = BF16

    @property
    def numbers(self):
        return tuple(x.replace("*", "DHW"[3 - len(self.image) :]) for x in self.layout)

    @property
    def shapes(self):
        """Of the input and the filter."""
        ins, outs = self.channels
        sizes = {"N": (self.batch,), "C": (ins,), "I": (ins // self.groups[0],), "O": (outs,)}
        return [
            tuple(size for letter in letters for size in sizes.get(letter, extents))
            for letters, extents in zip(self.layout[:2], (self.image, self.window), strict=True)
        ]

    def operands(self):
        return [integers(shape, self.dtype, seed) for seed, shape in enumerate(self.shapes)]

    def through(self, ops, **keywords):
        """A function of the input and the filter. `ops` is `gm` or `lax`."""
        return functools.partial(
            ops.conv_general_dilated,
            window_strides=self.strides or (1,) * len(self.image),
            padding=self.padding,
            lhs_dilation=self.lhs_dilation,
            rhs_dilation=self.rhs_dilation,
            dimension_numbers=self.numbers,
            feature_group_count=self.groups[0],
            batch_group_count=self.groups[1],
            **keywords,
        )

    def reference(self, x, w):
        """It pads first: on a CPU, JAX 0.11 reads past the input of a 1 x 1 window padded by -1."""
        if isinstance(self.padding, str):
            return self.through(lax)(x, w)
        spreads = self.lhs_dilation or (1,) * len(self.image)
        axes = (self.numbers[0].index(x) for x in "DHW"[3 - len(self.image) :])
        widths = {i: (*pads, x - 1) for i, pads, x in zip(axes, self.padding, spreads, strict=True)}
        padded = lax.pad(x, 0.0, [widths.get(i, (0, 0, 0)) for i in range(x.ndim)])
        return self.through(lax)(
            lax.optimization_barrier(padded), w, padding="VALID", lhs_dilation=None
        )

    def with_cotangent(self):
        x, w = self.operands()
        return x, w, integers(jax.eval_shape(self.through(lax), x, w).shape, self.dtype, 2)


def with_gradients(convolve):
    def step(x, w, g):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(g)

    return step


def check(form, config=None, results=(0, 1, 2)):
    """The output and both gradients, under the present options. Each element must be exact."""
    arguments = form.with_cotangent()
    exact = on_cpu(with_gradients(form.reference), *(x.astype(F32) for x in arguments))
    ours = with_gradients(form.through(gm, config=config))
    for i in results:
        found = into_poison(lambda *xs, i=i: ours(*xs)[i], *arguments)
        assert_same(found, exact[i].astype(form.dtype))


@st.composite
def forms(draw, ranks=(1, 2, 3), channels=(8, 72), groups=((1, 1),), dtype=BF16):
    rank, counts = draw(st.sampled_from(ranks)), draw(st.sampled_from(groups))

    def per_axis(values):
        return draw(st.tuples(*[values] * rank))

    def order(letters):
        return "".join(draw(st.permutations(letters)))

    sides, steps, pads = st.integers(3, (40, 8, 4)[rank - 1]), st.integers(1, 3), st.integers(-1, 4)
    ins, outs = (draw(st.sampled_from(channels)) * max(counts) for _ in range(2))
    usual = draw(st.sampled_from([CHANNELS_LAST, OHWI, CHANNELS_FIRST, None]))
    return Form(
        *(per_axis(sides), per_axis(steps), (ins, outs), draw(steps) * counts[1]),
        *(per_axis(steps), per_axis(st.tuples(pads, pads))),
        *(per_axis(st.sampled_from([1, 1, 2])), per_axis(st.integers(1, 2))),
        *(usual or (order("N*C"), order("*IO"), order("N*C")), counts, dtype),
    )
