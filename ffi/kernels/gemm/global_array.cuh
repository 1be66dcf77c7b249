// An array that a GEMM writes, or that its epilogue reads.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/tensor_copy.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// An array has a tensor map if TMA moves any of it, and strides if anything else does.
struct GlobalArray {
  const TensorMap* map;
  StridedMatrices strided;
};

// Gives the part of an array that a store takes as its `Destination`.
template <class Destination>
GPUMEM_DEVICE const Destination& part_of(const GlobalArray& array) {
  return array;
}
template <>
GPUMEM_DEVICE const TensorMap& part_of(const GlobalArray& array) {
  return *array.map;
}
template <>
GPUMEM_DEVICE const StridedMatrices& part_of(const GlobalArray& array) {
  return array.strided;
}

}  // namespace gpumem::kernels
