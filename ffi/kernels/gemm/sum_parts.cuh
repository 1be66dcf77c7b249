// The second step of a split K: adds the workspace's parts, first to last, and rounds the sum.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/load.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"

namespace gpumem::kernels {

// Each part has `elements` elements, a multiple of `Width`.
template <u32 Width>
GPUMEM_DEVICE Vector<float, Width> add_parts(const float* first, u64 elements, u64 parts) {
  constexpr u32 kLoadsInFlight = 16;
  Vector<float, Width> sum{};
#pragma unroll 1
  for (u64 part = 0; part < parts; part += kLoadsInFlight) {
    Vector<float, Width> values[kLoadsInFlight] = {};
#pragma unroll
    for (u32 i = 0; i < kLoadsInFlight; ++i) {
      const float* source = first + (part + i) * elements;
      if (part + i < parts) values[i] = load<LoadOptions{.width = Width}>(source);
    }
#pragma unroll
    for (const auto& value : values) {
#pragma unroll
      for (u32 j = 0; j < Width; ++j) sum[j] += value[j];
    }
  }
  return sum;
}

template <class Element, u32 Width, u32 Threads>
struct SumParts {
  static constexpr u32 kThreads = Threads;

  struct Shape {
    u64 elements;
    u64 parts;
  };

  static GPUMEM_DEVICE void run(const float* workspace, Element* result, const Shape& shape) {
    const u64 first = (u64{blockIdx.x} * Threads + threadIdx.x) * Width;
    if (first >= shape.elements) return;
    const auto sum = add_parts<Width>(workspace + first, shape.elements, shape.parts);
    Vector<Element, Width> rounded;
#pragma unroll
    for (u32 j = 0; j < Width; ++j) rounded[j] = static_cast<Element>(sum[j]);
    store(reinterpret_cast<Vector<Element, Width>*>(result + first), rounded);
  }
};

}  // namespace gpumem::kernels
