// Split-K within a cluster: each CTA leaves its partial sums in its own shared memory, and then
// all of them add those up, always in the same order.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/distributed_shared.cuh"
#include "gpumem/half.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"

namespace gpumem {

inline constexpr u32 kMaxClusterLayers = 8;

namespace detail {

template <Dtype Type>
using FloatOf = If<Type == Dtype::F32, float, If<Type == Dtype::BF16, BFloat16, Float16>>;

}  // namespace detail

// `destination` is in global memory, and aligned to `Width` elements.
template <Dtype Type, u32 Width>
GPUMEM_DEVICE void store_rounded(u8* destination, const float (&values)[Width]) {
  using Element = detail::FloatOf<Type>;
  Vector<Element, Width> rounded;
#pragma unroll
  for (u32 i = 0; i < Width; ++i) rounded[i] = static_cast<Element>(values[i]);
  store(reinterpret_cast<Vector<Element, Width>*>(destination), rounded);
}

// One CTA's float32 sums for a tile of the result. With `Transposed`, the accumulators hold the
// tile's transpose.
template <u32 Rows, u32 Columns, bool Transposed = false>
class alignas(16) PartialTile {
  // Spreads the values that a warp writes at once over all the banks.
  static constexpr u32 kPitch = Columns + (Transposed ? 4 : 8);

 public:
  // Takes one warp's 16 rows of an accumulator, which start at the accumulators' `first_row`. If
  // A's rows were permuted, `QuadStep` rows lie between those of neighbouring quads of lanes, and
  // `RowStep` between a thread's two.
  template <u32 QuadStep = 1, u32 RowStep = 8, u32 Count>
  GPUMEM_DEVICE void write(const float (&fragments)[Count], u32 first_row) {
    static_assert(2 * Count == (Transposed ? Rows : Columns), "the fragments must span the tile");
#pragma unroll
    for (u32 i = 0; i < Count; i += 2) {
      const u32 row = first_row + lane_index() / 4 * QuadStep + i / 2 % 2 * RowStep;
      const u32 column = i / 4 * 8 + lane_index() % 4 * 2;
      if constexpr (Transposed) {
        values_[column][row] = fragments[i];
        values_[column + 1][row] = fragments[i + 1];
      } else {
        store_shared_pair(&values_[row][column], __float_as_uint(fragments[i]),
                          __float_as_uint(fragments[i + 1]));
      }
    }
  }

  // Adds up the tiles at this place in `layers` ClusterLayers. `visit(row, column, sums)` gets each
  // `Width` elements of the first `rows` by `columns`, in one thread of one of the CTAs. `columns`
  // is a multiple of `Width`.
  //
  // All `Threads` threads of each of those CTAs call it, between two cluster barriers.
  template <class Layer, u32 Threads, u32 Width, class Visit>
  GPUMEM_DEVICE void for_each_sum(u32 layers, u32 rows, u32 columns, Visit visit) const {
    for_each_sum_of_parts<Layer, Threads, Width, 1>(
        layers, rows, columns, [&](u32 row, u32 column, const Vector<float, Width>(&sums)[1]) {
          visit(row, column, sums[0]);
        });
  }

  // The same, for a tile that holds `Parts` matrices side by side, as a gate's holds two products.
  // `columns` counts those of one, and `sums` is an array with the same elements of each.
  template <class Layer, u32 Threads, u32 Width, u32 Parts, class Visit>
  GPUMEM_DEVICE void for_each_sum_of_parts(u32 layers, u32 rows, u32 columns, Visit visit) const {
    // Load latency dominates, so a thread with several vectors starts their loads together.
    constexpr u32 kVectorsPerThread = ceil_div(Rows * Columns / Width, Threads);
    constexpr u32 kBatch = ceil_div(4U, Parts);
    if (kVectorsPerThread > 2 && layers <= 2) {
      add_layers<Layer, Threads, Width, Parts, 2, kBatch>(layers, rows, columns, visit);
    } else if (kVectorsPerThread > 4 && layers <= 4) {
      add_layers<Layer, Threads, Width, Parts, 4, kBatch>(layers, rows, columns, visit);
    } else {
      add_layers<Layer, Threads, Width, Parts, kMaxClusterLayers, 1>(layers, rows, columns, visit);
    }
  }

 private:
  template <class Layer, u32 Threads, u32 Width, u32 Parts, u32 MaxLayers, u32 Batch, class Visit>
  GPUMEM_DEVICE void add_layers(u32 layers, u32 rows, u32 columns, Visit visit) const {
    constexpr u32 kVectorsPerRow = Columns / Parts / Width;
    const u32 vectors = min(rows, Rows) * kVectorsPerRow;
    const u32 step = layers * Threads;
    // A load that nothing used could still be in flight when its CTA is allowed to exit.
    const auto is_wanted = [&](u32 i) {
      return i < vectors && i % kVectorsPerRow * Width < columns;
    };
#pragma unroll 1
    for (u32 first = Layer::index() * Threads + threadIdx.x; first < vectors;
         first += Batch * step) {
      Vector<float, Width> terms[Batch * Parts][MaxLayers] = {};
#pragma unroll
      for (u32 slot = 0; slot < Batch * Parts * MaxLayers; ++slot) {
        const u32 i = first + slot / (Parts * MaxLayers) * step;
        const u32 left = slot / MaxLayers % Parts * (Columns / Parts);
        const u32 layer = slot % MaxLayers;
        if (!is_wanted(i) || layer >= layers) continue;
        const float* term = &values_[i / kVectorsPerRow][left + i % kVectorsPerRow * Width];
        terms[slot / MaxLayers][layer] = load_from_cta(
            reinterpret_cast<const Vector<float, Width>*>(term), Layer::twin_in(layer));
      }
#pragma unroll
      for (u32 turn = 0; turn < Batch; ++turn) {
        const u32 i = first + turn * step;
        if (!is_wanted(i)) continue;
        Vector<float, Width> sums[Parts];
#pragma unroll
        for (u32 part = 0; part < Parts; ++part) sums[part] = sum(terms[turn * Parts + part]);
        visit(i / kVectorsPerRow, i % kVectorsPerRow * Width, sums);
      }
    }
  }

  template <u32 Width, u32 Count>
  static GPUMEM_DEVICE Vector<float, Width> sum(const Vector<float, Width> (&terms)[Count]) {
    Vector<float, Width> total = terms[0];
#pragma unroll
    for (u32 term = 1; term < Count; ++term) {
#pragma unroll
      for (u32 j = 0; j < Width; ++j) total[j] += terms[term][j];
    }
    return total;
  }

  float values_[Rows][kPitch];
};

}  // namespace gpumem
