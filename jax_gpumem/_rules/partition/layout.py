"""Decides which mesh axes split each factor, from how the arrays are sharded."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec

from jax_gpumem._contraction import Size
from jax_gpumem._rules.partition.factors import Factors, Label, Labels

MeshAxes = tuple[str, ...]
# The mesh axes along each axis of an array, major first.
Spec = Sequence[MeshAxes]


@dataclasses.dataclass(frozen=True)
class Layout:
    factors: Factors
    sizes: Mapping[Label, Size]
    mesh: Mapping[str, int]
    split: Mapping[Label, MeshAxes]
    scattered: Mapping[Label, MeshAxes] = dataclasses.field(default_factory=dict)
    """The results are split further over these, by the collective that adds their parts."""

    def count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def axes(self, label: Label | None, after_sum: bool = False) -> MeshAxes:
        return self.split.get(label, ()) + self.scattered.get(label, ()) * after_sum

    @property
    def summed_axes(self) -> MeshAxes:
        summed = filter(self.factors.is_summed, self.split)
        return tuple(axis for label in summed for axis in self.split[label])

    @property
    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(self._spec(x.labels, x.follows_sum) for x in self.factors.operands)

    @property
    def result_specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(self._spec(labels, after_sum=True) for labels in self.factors.results)

    def divides(self, label: Label, axes: MeshAxes) -> bool:
        granule = self.factors.granules.get(label, 1)
        return self.sizes[label] % (self.count(axes) * granule) == 0

    def _spec(self, labels: Labels, after_sum: bool) -> PartitionSpec:
        return PartitionSpec(*(self.axes(label, after_sum) or None for label in labels))


def can_follow(whole: Layout, operands: Sequence[Spec], results: Sequence[Spec]) -> bool:
    """Whether each axis that is sharded may be split so."""
    labels = (*(x.labels for x in whole.factors.operands), *whole.factors.results)
    return all(
        label is not None and whole.divides(label, axes)
        for own, spec in zip(labels, (*operands, *results), strict=True)
        for label, axes in zip(own, spec, strict=True)
        if axes
    )


def choose_layout(
    whole: Layout, operands: Sequence[Spec], results: Sequence[Spec], may_pad: bool
) -> Layout:
    """Leaves in place as many arrays as it can, as XLA does.

    So under FSDP, where the activations and the result agree on an axis that the weight uses for K,
    it is the weight that is gathered.
    """
    factors, split = whole.factors, dict[Label, MeshAxes]()
    for label, axes in _claims(whole, operands, results):
        own = split.get(label, ())
        taken = {axis for other in split if other != label for axis in split[other]}
        fits = whole.divides(label, axes) or (may_pad and label not in factors.granules)
        if fits and axes[: len(own)] == own and taken.isdisjoint(axes):
            split[label] = axes
    layout = dataclasses.replace(whole, split=split)

    scattered = {}
    for label, wanted in zip(factors.results[0], results[0], strict=True):
        own = layout.axes(label)
        further = wanted[len(own) :]
        is_sum = label is not None and further and {*further} <= {*layout.summed_axes}
        if is_sum and wanted[: len(own)] == own and layout.divides(label, wanted):
            scattered[label] = further
    return dataclasses.replace(layout, scattered=scattered)


def _claims(
    whole: Layout, operands: Sequence[Spec], results: Sequence[Spec]
) -> list[tuple[Label, MeshAxes]]:
    """Each way in which an array splits a factor: first those of more arrays, then the cheaper."""
    factors = whole.factors
    # Arrays with the same labels, such as a gate's two weights, count once.
    pairs = reversed([*zip(factors.operands, operands, strict=True)])
    inputs = {tuple(x.labels): spec for x, spec in pairs if not x.follows_sum}
    arrays = [(factors.results[0], results[0]), *inputs.items()]
    votes = collections.Counter(
        (label, axes[: length + 1])
        for labels, spec in arrays
        for label, axes in zip(labels, spec, strict=True)
        for length in range(len(axes) * (label is not None))
    )

    def elements(labels: Labels) -> int:
        return math.prod(x for x in map(whole.sizes.get, labels) if isinstance(x, int))

    def gathered(label: Label, axes: MeshAxes) -> int:
        """The operands that use these axes for something else, and a result that does not."""
        total = sum(
            elements(labels)
            for labels, spec in inputs.items()
            if any(x != label and {*own} & {*axes} for x, own in zip(labels, spec, strict=True))
        )
        wanted = dict(zip(*arrays[0], strict=True)).get(label, axes)
        return total + elements(arrays[0][0]) * (wanted[: len(axes)] != axes)

    return sorted(votes, key=lambda x: (x[0] != factors.keeps_split, -votes[x], gathered(*x)))
