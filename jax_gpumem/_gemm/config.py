"""The tunable shape of a GEMM kernel."""

import dataclasses
import operator


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How a kernel tiles a product. Each gives the same bits on every run.

    M and N are the kernel's own: N is the result's last axis. A configuration that is valid suits
    every shape, dtype and storage order, so gradients can use it too. docs/api.md lists the
    combinations that each card and Pallas take.

    Attributes:
      tile_m: rows of the result per CTA: a power of two from 8 to 256. For dense products on
        Hopper, also any multiple of 8 from 72, with a `tile_n` of 64, 128 or 256. Registers limit
        the tile's area.
      tile_n: columns per CTA: 8, 16, or a multiple of 32 up to 320. For dense products, Hopper's
        persistent kernel also takes the multiples of 16 from 80.
      cluster_m: CTAs of a cluster along M, which share their loads of the right operand. On
        Blackwell they also multiply in pairs, which needs a `tile_n` of 128 or 256.
      cluster_n: CTAs along N, which share the left operand.
      cluster_k: CTAs along K, up to 8. They add their sums through shared memory.
      split_k: clusters along K, up to 32. They add their sums through a workspace.
      stream_k: above 1, Hopper's persistent kernel shares out the K of the tiles that would not
        fill a wave, in runs of at least 1 / `stream_k` of it. Up to 128.
      stages: steps along K in flight, at least 2. None takes as many as shared memory holds.
      band: rows of clusters that sweep along N together, to reuse the L2 cache. With a `tile_m`
        that is under 64 or no power of two, columns that sweep along M.
      k_group_size: blocks of 128 bytes of K in each stage: 1, 2 or 4.
      static_schedule: deals tiles in a fixed order on Blackwell too, where the CUDA kernel would
        ask for them by cluster launch control.
      ping_pong: two warpgroups take whole tiles in turn, so that one stores while the other
        multiplies.
      direct_store: writes rows that TMA cannot address in place, rather than to a padded copy.
      eviction_hint: tells the L2 cache to drop the largest of the three arrays first.
      mma_sync: takes the kernel of cards that have neither wgmma nor tensor memory.

    Examples:
      >>> config = gm.GemmConfig(tile_n=128, cluster_m=1)
      >>> x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
      >>> with gm.options(arch="sm_90a"):
      ...     (entry,) = gm.explain(lambda x: gm.matmul(x, x, config=config), x)
      >>> entry.config.tile_n
      128
    """

    __module__ = "jax_gpumem"

    tile_m: int = 128
    tile_n: int = 256
    cluster_m: int = 2
    cluster_n: int = 1
    cluster_k: int = 1
    split_k: int = 1
    stream_k: int = 1
    stages: int | None = None
    band: int = 8
    k_group_size: int = 1
    static_schedule: bool = False
    ping_pong: bool = False
    direct_store: bool = False
    eviction_hint: bool = False
    mma_sync: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if isinstance(field.default, bool):
                if not isinstance(value, bool):
                    raise TypeError(f"GemmConfig.{field.name} must be True or False; got {value!r}")
                continue
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise TypeError(f"GemmConfig.{field.name} must be an integer; got {value!r}")
            object.__setattr__(self, field.name, operator.index(value))

    def __repr__(self) -> str:
        """Leaves out what is at its default, but for the tile."""
        shown = (
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)
            if field.name.startswith("tile") or getattr(self, field.name) != field.default
        )
        return f"GemmConfig({', '.join(shown)})"
