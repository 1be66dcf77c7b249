"""The record through which every shared service reaches an op, and the list of those records."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir

from jax_gpumem import _jax_private
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import Choice
from jax_gpumem._core.contraction import Labels
from jax_gpumem._core.memory_order import memory_order
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._core.request import Request
from jax_gpumem._core.search_space import SearchSpace
from jax_gpumem._core.target import UNKNOWN, Target
from jax_gpumem._options import Implementation

if TYPE_CHECKING:
    from jax_gpumem._rewriting.rewrite import EarlyRewrite, ProgramRewrite, Rewrite


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an op in a program."""

    op: "Op"
    request: Request
    operands: Sequence[ShapedArray]
    results: Sequence[ShapedArray]
    params: dict[str, Any]
    """The primitive's, but for `request`."""
    values: Sequence[ir.Value | None]
    """The operands in the module being lowered, which show what produced them."""
    target: Target = UNKNOWN

    def memory_order(self, operand: int, labels: Labels) -> Labels:
        """`labels`, which name that operand's axes, in the order of the array that it views."""
        value = self.values[operand]
        return labels if value is None else memory_order(value, labels)

    def __str__(self) -> str:
        return self.op.signature(self)


class Op:
    """One of our primitives. `define` registers it, and most subclass `KernelOp`.

    The primitive has a `request` among its parameters. Derivatives and `vmap` differ from op to
    op, and so are registered with JAX directly.
    """

    primitive: Primitive
    expansion: Callable[..., Any] | None = None
    """If given, the op lowers to this function of our other ops, which make their own choices."""
    rewrites: Sequence["Rewrite | EarlyRewrite | ProgramRewrite"] = ()
    """The patterns of JAX's own ops that `accelerate` replaces by it."""
    axes: Callable[..., Factors] | None = None
    """How it splits between devices, from the operands' types and all parameters but `request`.

    With None, every device gets whole arrays.
    """
    splits_without_a_kernel = False
    """Whether its `axes` serve XLA's implementation too, whose loop XLA could not split well."""
    when_split_apart = "each device runs another op"
    """What `explain` says where the shards run another op in its place."""
    as_jax_op: Callable[..., tuple[Primitive, Sequence[Any], dict[str, Any]]] | None = None
    """What a checkpoint policy is asked about, from the operands' types and the parameters."""
    resume: Callable[..., Any] | None = None
    """For an op whose derivative reads its results, which `jax_remat3` would compute again.

    From saved results and the op's arguments, it gives those results with their derivatives.
    """
    checked_like: str | None = None
    """The primitive of JAX's whose check for NaN applies to the result."""
    checked_steps: Callable[..., Any] | None = None
    """If given, `checkify` checks this function of the same arguments, and not the result."""
    measured_on: tuple[tuple[int, int], ...] = (HOPPER,)
    """The compute capabilities on which its kernels have run.

    Elsewhere they are the default only by `qualify` or `autotune`, which `gate.py` sees to.
    """
    has_cases = True
    """Whether its family has cases for the benchmark, the self-test and the shared test suites."""

    @property
    def family(self) -> str | None:
        return family_of(type(self).__module__)

    @property
    def title(self) -> str:
        """Names it in the files of a card."""
        return self.primitive.name.removeprefix("gpumem_")

    def abstract_eval(self, *operands: Any, **params: Any) -> Any:
        """The results' types, which are those of the expansion."""
        assert self.expansion is not None
        types = jax.make_jaxpr(functools.partial(self.expansion, **params))(*operands).out_avals
        return types if self.primitive.multiple_results else types[0]

    def choose(self, site: Site) -> Choice:
        raise NotImplementedError(f"{self} needs either an expansion or a choice")

    def expansion_at(self, site: Site) -> Callable[..., Any] | None:
        """Like `expansion`, for an op whose parts depend on where it will run."""
        return None

    def is_a_gather(self, params: dict[str, Any]) -> bool:
        """Whether it lowers to one of XLA's gathers, which XLA can merge with its neighbours."""
        return False

    def run_eagerly(self, *operands: jax.Array, **params: Any) -> Any:
        return _jax_private.run_through_xla(self.primitive, *operands, **params)

    def signature(self, site: Site) -> str:
        """Names the site in `explain`."""
        return signature_of(site.operands, site.results)

    def fingerprint(self, params: dict[str, Any], card: Card | None) -> object:
        """All but the types that decides what it runs. Its repr is the same in every process."""
        return sorted(x for x in params.items() if x[0] != "out_sharding")

    def search(self, site: Site) -> Callable[[Implementation, Card], SearchSpace] | None:
        """What `autotune` measures, if anything. It reports an `Obstacle` as an excuse."""
        return None

    def __repr__(self) -> str:
        return self.primitive.name


OPS: dict[Primitive, Op] = {}


def family_of(module: str) -> str | None:
    """The folder in `_ops` that holds the module of that name."""
    path = module.split(".")
    return path[2] if path[:2] == ["jax_gpumem", "_ops"] else None


def modules_by_family(name: str) -> list[ModuleType]:
    """Imports `name` for each family that has cases, with its folder in `_ops` in place of "{}"."""
    families = sorted({op.family for op in OPS.values() if op.has_cases and op.family})
    return [importlib.import_module(name.format(family)) for family in families]


def signature_of(operands: Sequence[ShapedArray], results: Sequence[ShapedArray]) -> str:
    before, after = (
        [f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in avals]
        for avals in (operands, results)
    )
    return " ".join([*before, "->", *after])
