"""How a family tells `accelerate` which of JAX's ops it can replace."""

from collections.abc import Callable
from typing import NamedTuple

from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.op import OPS
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._core.request import Request
from jax_gpumem._rewriting.candidate import Candidate
from jax_gpumem._rewriting.kinds import Storage


class Pattern:
    """A step of the named primitive, whose first arguments come from steps that match in turn.

    None stands for any argument. A step that something else also reads does not match, since the
    replacement would not spare its work.
    """

    def __init__(self, name: str, *arguments: "Pattern | None") -> None:
        self.name, self.arguments = name, arguments

    def __len__(self) -> int:
        return 1 + sum(map(len, filter(None, self.arguments)))

    def match(self, last: Step, storage: Storage) -> list[Step] | None:
        """The steps, each after those that it reads."""
        if last.name != self.name:
            return None
        steps = []
        for pattern, value in zip(self.arguments, last.arguments, strict=False):
            if pattern is None:
                continue
            source = value.step if storage.only_user(value) is last else None
            if not (found := source and pattern.match(source, storage)):
                return None
            steps += found
        return [*dict.fromkeys(steps), last]


class Rewrite(NamedTuple):
    """Larger patterns are tried first, and the steps of one that declines are left to smaller."""

    pattern: Pattern
    op: str
    """What `explain` calls the replacement, and its kind for `accelerate`'s `skip` and `only`."""
    replace: Callable[[Candidate], list[Step] | None]
    """Declines with None, or with an `Obstacle` where `explain` should say why."""
    axes: Callable[[Step], Factors] | None = None
    """The replacement's, for a product whose neighbours may have to stay XLA's on a mesh."""


class EarlyRewrite(NamedTuple):
    """Runs before differentiation, which would scatter what it replaces over two passes.

    It sees the steps within small `jit`s, and within JAX's softmax and log-sum-exp.
    """

    name: str
    """That of the step which it starts from. A candidate has only that step."""
    op: str
    find: Callable[[Step, Storage], list[Value] | None]
    """None if it has no match. Otherwise the arrays that it would rather have as formulas.

    Where one is an input of a loop or a call, the steps that make it are moved inside.
    """
    replace: Callable[[Candidate], list[Step] | None]
    remarked: Callable[[Step, Storage], Step] = lambda step, _: step
    """Where a match that is left alone gets its remark, across which nothing is folded."""
    turn: int = 0
    """It sees the program as those of earlier turns have left it."""


class ProgramRewrite(NamedTuple):
    """Edits a whole program, in which the products are already ours.

    It must not replace a step that has a `function`, as those in a skipped scope do.
    """

    op: str
    apply: Callable[[Program, Request, Callable[[], Storage]], None]
    """Its last argument says what is stored in the program as it then is."""
    before_epilogues: bool = False
    """Whether it runs before the products take their epilogues, and not after."""


def every_kind() -> set[str]:
    return {x.op for op in OPS.values() for x in op.rewrites}


def every_rewrite() -> list[Rewrite]:
    found = (x for op in OPS.values() for x in op.rewrites if isinstance(x, Rewrite))
    return sorted(found, key=lambda x: -len(x.pattern))


def every_early_rewrite() -> list[EarlyRewrite]:
    found = (x for op in OPS.values() for x in op.rewrites if isinstance(x, EarlyRewrite))
    return [*dict.fromkeys(found)]


def every_program_rewrite() -> list[ProgramRewrite]:
    return [x for op in OPS.values() for x in op.rewrites if isinstance(x, ProgramRewrite)]
