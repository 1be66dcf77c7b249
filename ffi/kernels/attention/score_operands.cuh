// The arrays that the generated functions of scores and masks read.
//
// Bit i of `Axes` is set if an array varies along axis i of [batch, heads, queries, keys].
#pragma once

#include "attention/geometry.cuh"
#include "gpumem/common.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/vector.cuh"

namespace gpumem::kernels::attention {

// One score. Its place in the block of a tile and a step is the sum of a part that is the thread's
// own and one that is known at compile time, so that reading many elements takes few addresses.
struct Element : Position {
  u32 own_query;
  u32 own_key;
  u32 known_query;       // A multiple of 8.
  u32 known_key;         // It shares no bit with `own_key`.
  bool has_paired_keys;  // Whether the thread also has the other key of an aligned pair.
};

// An array that each thread reads from global memory.
template <class Bits, u32 Axes>
struct Broadcast {
  // Positions past the last token are never used, and get its value.
  GPUMEM_DEVICE Bits operator[](const Position& at) const {
    u64 index = (Axes & 1) != 0 ? at.batch : 0;
    if constexpr ((Axes & 2) != 0) index = index * heads + at.head;
    if constexpr ((Axes & 4) != 0) index = index * queries + min(at.query, queries - 1);
    if constexpr ((Axes & 8) == 0) return __ldg(data + index);
    const Bits* row = data + index * keys;
    return __ldg(row + min(at.key, keys - 1));
  }

  const Bits* data;
  u32 heads;
  u32 queries;
  u32 keys;
};

// One block, in shared memory, of an array that has an element for each query and key. It travels
// through the pipeline with its step, since the threads could not hide the latency of so many
// loads.
template <class Bits, u32 Axes, u32 Queries, u32 Keys>
class StagedBlock {
  static constexpr u32 kSize = sizeof(Bits);
  static constexpr u32 kRowBytes = Keys * kSize;
  using Bytes = OperandTile<Dtype::E4M3, Major::K, Queries, gcd(kRowBytes, 128), kRowBytes>;

 public:
  // The map has the coordinates (key, query, head, batch), and a box of one panel.
  GPUMEM_DEVICE void load(const TensorMap& map, Mbarrier& full, const Position& first) {
#pragma unroll
    for (u32 panel = 0; panel < Bytes::kPanels; ++panel) {
      cp_async_bulk_tensor_shared_cluster_global(
          bytes_.rows[panel * Queries], map, full,
          {static_cast<i32>(first.key + panel * Bytes::kSwizzleBytes / kSize),
           static_cast<i32>(first.query), (Axes & 2) != 0 ? static_cast<i32>(first.head) : 0,
           (Axes & 1) != 0 ? static_cast<i32>(first.batch) : 0});
    }
  }

  GPUMEM_DEVICE Bits operator[](const Element& at) const {
    constexpr u32 kWidth = Bytes::kSwizzleBytes;
    const u32 byte = at.known_key / 2 * 2 * kSize;
    const u32 own = Bytes::offset_of(at.own_query, at.own_key * kSize) ^ byte % kWidth;
    const u8* address = bytes_.rows[byte / kWidth * Queries + at.known_query] + own;
    if (!at.has_paired_keys) return *reinterpret_cast<const Bits*>(address);
    using Pair = detail::If<sizeof(Bits) == 1, u16, detail::If<sizeof(Bits) == 2, u32, u64>>;
    const Pair pair = *reinterpret_cast<const Pair*>(address);
    return static_cast<Bits>(pair >> at.known_key % 2 * 8 * kSize);
  }

 private:
  Bytes bytes_;
};

}  // namespace gpumem::kernels::attention
