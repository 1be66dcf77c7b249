// Lets `cuda_kernel` check a tensor map against the loader or store that takes it.
//
// With GPUMEM_CHECK_TENSOR_MAPS, the map's address goes into a comment in the PTX, from which
// jax_gpumem/_ops/user_kernel/map_uses.py reads it. The code that is launched is compiled without.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/tensor_copy.cuh"

namespace gpumem::detail {

// NumPy's name for a float type. TMA only moves bits, so any other type goes by its size alone.
GPUMEM_CONSTEXPR PtxText float_name(Dtype type) {
  if (type == Dtype::BF16) return "bfloat16";
  if (type == Dtype::F16) return "float16";
  if (type == Dtype::F32) return "float32";
  if (type == Dtype::E4M3) return "float8_e4m3fn";
  if (type == Dtype::E5M2) return "float8_e5m2";
  return "bits";
}

// `Taker` needs a tiled map whose box is `Rows` rows, each as wide as the swizzle.
template <PtxText Taker, Dtype Type, u32 Rank, u32 Rows, u32 SwizzleBytes>
GPUMEM_DEVICE void expect_map([[maybe_unused]] const TensorMap& map) {
#ifdef GPUMEM_CHECK_TENSOR_MAPS
  asm volatile("// gpumem.expect_map %0, %1, %2, %3, %4, %5, %6;"
               :
               : "l"(&map), GPUMEM_TEXT(Taker), GPUMEM_TEXT(float_name(Type)), "n"(size_of(Type)),
                 "n"(Rank), "n"(Rows), "n"(SwizzleBytes));
#endif
}

}  // namespace gpumem::detail
