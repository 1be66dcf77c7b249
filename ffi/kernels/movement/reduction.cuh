// The arithmetic of a reduction, with JAX's treatment of NaN.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/options.cuh"
#include "gpumem/vector.cuh"

namespace gpumem::kernels {

template <ReduceOp Op, class T>
GPUMEM_DEVICE T combine(T a, T b) {
  using enum ReduceOp;
  if constexpr (Op == ADD) {
    return a + b;
  } else if constexpr (Op == MIN || Op == MAX) {
    // Given a NaN, the min and max instructions would return the other operand.
    if (a != a || b != b) return a + b;  // NOLINT(misc-redundant-expression)
    return Op == MIN ? min(a, b) : max(a, b);
  } else if constexpr (Op == AND) {
    return a & b;
  } else if constexpr (Op == OR) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <class To, class From, u32 Width>
GPUMEM_DEVICE Vector<To, Width> convert(const Vector<From, Width>& from) {
  Vector<To, Width> to;
#pragma unroll
  for (u32 i = 0; i < Width; ++i) to[i] = static_cast<To>(from[i]);
  return to;
}

template <ReduceOp Op, class Sum, class T, u32 Width>
GPUMEM_DEVICE void fold_into(Vector<Sum, Width>& sums, const Vector<T, Width>& values) {
#pragma unroll
  for (u32 i = 0; i < Width; ++i) sums[i] = combine<Op>(sums[i], static_cast<Sum>(values[i]));
}

}  // namespace gpumem::kernels
