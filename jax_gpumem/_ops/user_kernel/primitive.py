"""The primitive that launches a user's kernel."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import Choice, card_to_run_on, require_components
from jax_gpumem._core.define import define
from jax_gpumem._core.looped_vmap import batch_in_a_loop
from jax_gpumem._core.op import Op, Site
from jax_gpumem._cuda.launch import Launch
from jax_gpumem._errors import Obstacle, UnsupportedError
from jax_gpumem._ops.user_kernel import binding, preflight, signature
from jax_gpumem._ops.user_kernel.launch_shape import LaunchShape
from jax_gpumem._ops.user_kernel.revision import Revision


@dataclasses.dataclass(frozen=True, repr=False)
class KernelCall:
    revision: Revision
    shape: LaunchShape
    arguments: tuple[binding.Buffer | binding.Scalar, ...]
    results: tuple[binding.Buffer, ...]
    """The results that are not aliases, and so have parameters of their own."""
    out_shapes: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]
    """Pairs of an operand's index and a result's."""

    def __repr__(self) -> str:
        return f"{self.revision.label}<<<{self.shape.grid}, {self.shape.block}>>>"


# Parameters: `call` and `request`.
kernel_p = Primitive("gpumem_cuda_kernel")
kernel_p.multiple_results = True


@kernel_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, call: KernelCall, **_: Any) -> list[ShapedArray]:
    # Under shard_map, a result can differ wherever any operand does.
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    manual = ManualAxisType(varying=varying)
    mesh = next((x.sharding.mesh for x in operands if not x.sharding.mesh.empty), None)
    whole = NamedSharding(mesh, PartitionSpec()) if mesh else None
    return [
        ShapedArray(out.shape, out.dtype, sharding=whole, manual_axis_type=manual)
        for out in call.out_shapes
    ]


def _refuse_derivative(*_: Any, call: KernelCall, **__: Any) -> Any:
    raise TypeError(
        f"the kernel {call.revision.label} has no derivative; give it one with jax.custom_vjp or"
        " jax.custom_jvp"
    )


class _UserKernel(Op):
    primitive = kernel_p
    has_cases = False  # The kernels are the user's.

    def choose(self, site: Site) -> Choice:
        call: KernelCall = site.params["call"]
        interpret = site.request.interpret
        try:
            card = card_to_run_on(site.request, site.target)
            require_components(card, interpret=interpret)
        except Obstacle as obstacle:
            raise UnsupportedError(f"{call.revision.label} cannot run: {obstacle}.") from None
        for buffer in (*call.arguments, *call.results):
            if getattr(buffer, "recipe", None) and card.compute_capability < HOPPER:
                raise ValueError(
                    f"{buffer.name} is a TensorMap, which needs sm_90 or later; the card is"
                    f" {card.arch}"
                )
        own = Choice("cuda", "the caller's own kernel", functools.partial(_launch, call, card))
        return own.on(card, interpret=interpret)


def _launch(call: KernelCall, card: Card, *operands: jax.Array) -> list[jax.Array]:
    build = call.revision.build(card.arch)
    types, shared_bytes = signature.read(build.compiled.cubin)
    shape = dataclasses.replace(call.shape, shared_bytes=shared_bytes or call.shape.shared_bytes)
    shape.check_for(card)
    binding.check_grid_constants(build.name, types, build.grid_constants)
    values = binding.in_parameter_order(build.name, types, call.arguments, call.results)
    parameters, constants = binding.bind(build.name, types, values, len(operands))
    preflight.check_arrays(build, types, values, dict(call.aliases))
    if 0 in call.shape.grid:
        kept = {result: operands[operand] for operand, result in call.aliases}
        return [kept.get(i, jnp.zeros(x.shape, x.dtype)) for i, x in enumerate(call.out_shapes)]
    preflight.check_shared_memory(build, shape.shared_bytes)
    launch = Launch(
        cubin=build.compiled.cubin,
        compiled=build.compiled,
        kernel=build.compiled.symbol,
        parameters=tuple(parameters),
        **vars(shape),
    )
    return launch(
        [*operands, *map(jnp.asarray, constants)], call.out_shapes, aliases=dict(call.aliases)
    )


ad.primitive_jvps[kernel_p] = _refuse_derivative
# One launch for each slice is right whatever the kernel does with its grid.
batching.fancy_primitive_batchers[kernel_p] = functools.partial(batch_in_a_loop, kernel_p.bind)
define(_UserKernel())
