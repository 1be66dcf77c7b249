"""Wraps a line of device code in a kernel that gives it something of every kind to work on."""

from jax_gpumem._cuda import resources

HEADERS = sorted(path.name for path in (resources.source_dirs()[0] / "gpumem").glob("*.cuh"))

PRELUDE = (
    "".join(f'#include "gpumem/{header}"\n' for header in HEADERS)
    + """
using namespace gpumem;
using enum CacheEviction;
using enum Consistency;
using enum Dtype;
using enum ReduceOp;

struct Shared {
  SharedTile<u16, 16, 64, Swizzle<3, 3, 3>> tile;
  CancelResponse response;
  Mbarrier barrier;
};

template <class T>
GPUMEM_DEVICE void keep(void* out, const T& value) { *static_cast<T*>(out) = value; }

// The compiler cannot tell which memory this points to.
template <class T>
GPUMEM_DEVICE T* anywhere(u64 address) {
  asm volatile("" : "+l"(address));
  return reinterpret_cast<T*>(address);
}

// A buffer is 16 KiB.
template <class Cluster, u32 KGroupSize = 1, u32 Buffers = 4, u32 Stages = Buffers / KGroupSize,
          class ClusterB = Cluster, Operand SideB = Operand::B>
GPUMEM_DEVICE void fill_stage(const TensorMap& map, u32 k_block) {
  using Tile = OperandTile<BF16, Major::K, 64>;
  struct Ring {
    OperandStage<Tile, Tile> buffers[Buffers];
    Pipeline<Stages, 1, Cluster> pipeline;
  }& ring = *external_memory<Ring>();
  typename decltype(ring.pipeline)::Producer producer(ring.pipeline);
  load_AB<KGroupSize>(producer, ring.buffers, TmaTileLoader<Operand::A, Tile, Cluster, 0>(map),
                      TmaTileLoader<SideB, Tile, ClusterB, 0>(map), WorkTile{}, k_block);
}
"""
)


def kernel(name, code):
    return f"""
extern "C" __global__ void {name}(u32* g, const __grid_constant__ TensorMap map,
    i32 i, u32 n, u16 h) {{
  Shared& shared = *external_memory<Shared>();
  [[maybe_unused]] u16* s = shared.tile.elements;
  [[maybe_unused]] Mbarrier& bar = shared.barrier;
  {code};
}}
"""
