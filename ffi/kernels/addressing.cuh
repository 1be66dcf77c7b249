// The index arithmetic of the kernels that take plain buffers. Sizes are run-time values of 64
// bits, so one cubin serves every shape. jax_gpumem/_cuda/buffer_kernel.py fills these structs.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/vector.cuh"

namespace gpumem::kernels {

// Lets a generated entry point pass its buffers without knowing their types.
struct AnyPointer {
  template <class T>
  GPUMEM_DEVICE operator T*() const {  // NOLINT(misc-explicit-constructor)
    return static_cast<T*>(address);
  }

  void* address;
};

// Raw bytes, packed into registers. Given narrow elements, the compiler would put each in a
// register of its own, and wait for the load in order to unpack it.
template <u32 Bytes>
using Bits = detail::If<Bytes == 1, u8, detail::If<Bytes == 2, u16, Vector<u32, Bytes / 4>>>;

// Divides any number below 2^63 by multiplying.
struct Divisor {
  struct Result {
    u64 quotient;
    u64 remainder;
  };

  GPUMEM_DEVICE Result divide(u64 number) const {
    const u64 quotient = __umul64hi(2 * number, multiplier) >> shift;
    return {.quotient = quotient, .remainder = number - quotient * value};
  }

  u64 value;
  u64 multiplier;
  u64 shift;
};

// Turns an element's row-major index into its offset in a strided array.
template <u32 Rank>
struct Strided {
  GPUMEM_DEVICE u64 offset(u64 number) const {
    u64 sum = 0;
#pragma unroll
    for (u32 axis = Rank - 1; axis > 0; --axis) {
      const auto [rest, index] = sizes[axis].divide(number);
      sum += index * strides[axis];
      number = rest;
    }
    return sum + number * strides[0];
  }

  Divisor sizes[Rank];
  u64 strides[Rank];
};

}  // namespace gpumem::kernels
