// Writes a few small arrays in one launch, such as a decoder's rotated query, and the new token's
// key and value in their caches.
//
// Each array comes in parts, such as the two halves of a rotation. A part is a generated function
// of strided views, and has a run of the grid's CTAs. A thread makes two elements of it.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"

namespace gpumem::kernels::rows {

using i64 = long long;

// `Bits` has the size of an element of the result.
template <class Function, class Bits, u32 Rank, u32 Sources, u32 Starts>
struct Part {
  // Where the part's elements lie in an array.
  struct Places {
    i64 first;
    i64 strides[Rank];
  };
  struct Source {
    const void* data;
    u32 bytes;
    Places places;
  };
  // As in `dynamic_update_slice`, an index is moved so that the update stays within the cache.
  struct Start {
    const i32* index;
    i64 wrap;
    i64 most;
    i64 stride;
  };

  u32 sizes[Rank];
  Source sources[Sources];
  void* result;
  Places places;
  Start starts[Starts + 1];  // The spare one keeps the array from being empty.

  GPUMEM_DEVICE u32 elements() const {
    u32 count = 1;
#pragma unroll
    for (u32 axis = 0; axis < Rank; ++axis) count *= sizes[axis];
    return count;
  }

  GPUMEM_DEVICE void write_pair(u32 first) const {
    if (first >= elements()) return;
    const u32 pair[] = {first, min(first + 1, elements() - 1)};
    Bits* const base = static_cast<Bits*>(result) + offset();
    u32 operands[Sources][2];
#pragma unroll
    for (u32 i = 0; i < 2 * Sources; ++i)
      operands[i / 2][i % 2] = read(sources[i / 2], pair[i % 2]);
    u32 words[2] = {};
    Function::apply(nullptr, operands, words);
    base[place_of(pair[0], places)] = words[0];
    base[place_of(pair[1], places)] = sizeof(Bits) == 2 ? words[0] >> 16 : words[1];
  }

 private:
  GPUMEM_DEVICE i64 place_of(u32 element, const Places& in) const {
    i64 place = in.first;
#pragma unroll
    for (u32 axis = Rank; axis != 0; --axis) {
      place += element % sizes[axis - 1] * in.strides[axis - 1];
      element /= sizes[axis - 1];
    }
    return place;
  }

  GPUMEM_DEVICE u32 read(const Source& source, u32 element) const {
    const i64 place = place_of(element, source.places);
    if (source.bytes == 1) return static_cast<const u8*>(source.data)[place];
    if (source.bytes == 2) return static_cast<const u16*>(source.data)[place];
    return static_cast<const u32*>(source.data)[place];
  }

  GPUMEM_DEVICE i64 offset() const {
    i64 sum = 0;
#pragma unroll
    for (u32 i = 0; i != Starts; ++i) {
      const i64 index = *starts[i].index;
      const i64 wrapped = index < 0 ? index + starts[i].wrap : index;
      sum += min(max(wrapped, i64{0}), starts[i].most) * starts[i].stride;
    }
    return sum;
  }
};

template <u32 Threads, class... Parts>
class CacheUpdate {
 public:
  static GPUMEM_DEVICE void run(const Parts&... parts) {
    u32 block = blockIdx.x;
    (void)(writes(parts, block) || ...);
  }

 private:
  // Whether the block is one of this part's. If not, it is counted from the next part's first.
  static GPUMEM_DEVICE bool writes(const auto& part, u32& block) {
    const u32 blocks = ceil_div(part.elements(), 2 * Threads);
    if (block >= blocks) {
      block -= blocks;
      return false;
    }
    part.write_pair(2 * (block * Threads + threadIdx.x));
    return true;
  }
};

}  // namespace gpumem::kernels::rows
