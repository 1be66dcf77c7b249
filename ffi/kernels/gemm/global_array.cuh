// An array that a GEMM writes, or that its epilogue reads.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// An array has a tensor map if TMA moves any of it, and strides if anything else does.
struct GlobalArray {
  // Through these, a store takes the part that is its `Destination`.
  // NOLINTBEGIN(misc-explicit-constructor)
  GPUMEM_DEVICE operator const TensorMap&() const { return *map; }
  GPUMEM_DEVICE operator const StridedMatrices&() const { return strided; }
  // NOLINTEND(misc-explicit-constructor)

  const TensorMap* map;
  StridedMatrices strided;
};

}  // namespace gpumem::kernels
