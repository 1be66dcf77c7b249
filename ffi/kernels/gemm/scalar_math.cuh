// The operations of a fused epilogue that CUDA's built-ins lack, define otherwise than XLA, or
// compute with a branch. An epilogue is unrolled over a thread's elements, so a branch would keep
// the compiler from interleaving them.
#pragma once

#include "gpumem/common.cuh"
#ifdef __CUDACC__
#include "gpumem/fast_math.cuh"
#include "gpumem/half.cuh"
#endif

namespace gpumem::scalar {

#ifdef __CUDACC__  // Tests on the host define these, and fast_math.cuh's, in scalar_stand_ins.h.
namespace ptx {

GPUMEM_DEVICE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its relative error is at most 2^-11, so it is only for a result that is rounded to bfloat16.
GPUMEM_DEVICE float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

GPUMEM_DEVICE float div(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

GPUMEM_DEVICE float max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

GPUMEM_DEVICE float min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Each of these rounds a pair of floats into one word, with the first in its low half.
GPUMEM_DEVICE u32 to_bf16x2(float first, float second) { return BFloat16::pack(first, second); }
GPUMEM_DEVICE u32 to_f16x2(float first, float second) { return Float16::pack(first, second); }

// The only arithmetic on bfloat16 that sm_80 has.
GPUMEM_DEVICE u32 fma_bf16x2(u32 x, u32 y, u32 z) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

GPUMEM_DEVICE u32 fma_f16x2(u32 x, u32 y, u32 z) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

GPUMEM_DEVICE float from_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

}  // namespace ptx
#endif

// Formats. A single value of any of them is held in a float.

struct F32 {
  static constexpr u32 kExponentBits = 8;
  static constexpr u32 kMantissaBits = 23;
  static GPUMEM_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
  static GPUMEM_DEVICE u32 to_bits(float x) { return __float_as_uint(x); }
};

struct BF16 {
  static constexpr u32 kExponentBits = 8;
  static constexpr u32 kMantissaBits = 7;
  static GPUMEM_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits << 16); }
  static GPUMEM_DEVICE u32 to_bits(float x) { return __float_as_uint(x) >> 16; }
  static GPUMEM_DEVICE u32 pack(float first, float second) { return ptx::to_bf16x2(first, second); }
  static GPUMEM_DEVICE u32 fma(u32 x, u32 y, u32 z) { return ptx::fma_bf16x2(x, y, z); }
};

struct F16 {
  static constexpr u32 kExponentBits = 5;
  static constexpr u32 kMantissaBits = 10;
  static GPUMEM_DEVICE float from_bits(u32 bits) { return ptx::from_f16(static_cast<u16>(bits)); }
  static GPUMEM_DEVICE u32 to_bits(float x) { return ptx::to_f16x2(0.0F, x) >> 16; }
  static GPUMEM_DEVICE u32 pack(float first, float second) { return ptx::to_f16x2(first, second); }
  static GPUMEM_DEVICE u32 fma(u32 x, u32 y, u32 z) { return ptx::fma_f16x2(x, y, z); }
};

template <class Format>
inline constexpr u32 kSignBit = 1U << (Format::kExponentBits + Format::kMantissaBits);

// Two 16-bit floats in a word. One instruction computes and rounds both, so that rounding after
// every operation, as JAX's semantics do, costs no more than keeping float32 would.
template <class Format>
struct Packed {
  static constexpr u32 kBoth = 0x10001;
  static constexpr u32 kNegativeZeros = kBoth * kSignBit<Format>;
  static constexpr u32 kOnes =
      kBoth * (((1U << (Format::kExponentBits - 1)) - 1) << Format::kMantissaBits);

  static GPUMEM_DEVICE u32 add(u32 x, u32 y) { return Format::fma(y, kOnes, x); }
  static GPUMEM_DEVICE u32 sub(u32 x, u32 y) { return Format::fma(y, kOnes | kNegativeZeros, x); }
  static GPUMEM_DEVICE u32 mul(u32 x, u32 y) { return Format::fma(x, y, kNegativeZeros); }
  static GPUMEM_DEVICE u32 neg(u32 x) { return x ^ kNegativeZeros; }
};

// Floats. Each polynomial is a minimax fit of the function's relative error.

inline constexpr float kLargest = 0x1.fffffep127F;

// The highest power comes first.
template <class... Floats>
GPUMEM_DEVICE float polynomial(float x, float sum, Floats... coefficients) {
  ((sum = fmaf(sum, x, coefficients)), ...);
  return sum;
}

using ptx::coarse_tanh, ptx::div, ptx::max, ptx::min, ptx::sqrt;
GPUMEM_DEVICE bool is_finite(float x) { return fabsf(x) <= kLargest; }
GPUMEM_DEVICE bool is_nan(float x) { return x != x; }
GPUMEM_DEVICE float sign(float x) { return fabsf(x) > 0.0F ? copysignf(1.0F, x) : x; }

// Scaling x costs no more than an error in its last bit, which a product has anyway.
GPUMEM_DEVICE float logistic(float x) { return fast_reciprocal(1.0F + fast_exp2(x * -kLog2e)); }

// This has a third of the built-in's instructions. Its error is a few ulp of 1, even where the
// result is tiny.
GPUMEM_DEVICE float fast_tanh(float x) {
  return fmaf(fast_reciprocal(1.0F + fast_exp2(x * (2.0F * kLog2e))), -2.0F, 1.0F);
}

// With 1 + x = 2^k (1 + m) and |m| <= 1/3, the result is k ln 2 + log1p(m).
GPUMEM_DEVICE float log1p(float x) {
  const float sum = 1.0F + x;
  const u32 k_as_exponent = (F32::to_bits(sum) - F32::to_bits(2.0F / 3.0F)) & 0xff800000U;
  const auto scaled = [&](float y) { return F32::from_bits(F32::to_bits(y) - k_as_exponent); };
  // `sum` has lost the low bits of x. Scaling 4 instead of 1 keeps the largest k in range.
  const float m = scaled(x) + fmaf(scaled(4.0F), 0.25F, -1.0F);
  const float tail = polynomial(m, 0.14026499F, -0.15388736F, 0.13995782F, -0.16415928F, 0.2001117F,
                                -0.2500782F, 0.33333197F, -0.49999937F);
  constexpr float kScaledLn2 = 0x1.62e43p-24F;  // Undoes the shift of k into the exponent.
  const auto k = static_cast<float>(static_cast<i32>(k_as_exponent));
  const float result = fmaf(k, kScaledLn2, fmaf(m * tail, m, m));
  const float at_the_edges = fast_log2(sum);
  return is_finite(at_the_edges) ? copysignf(result, x) : at_the_edges;
}

// This has two thirds of the built-in's instructions, which matters to the exact GELU.
GPUMEM_DEVICE float erfc(float x) {
  const float a = min(fabsf(x), 10.1F);  // From here on the result underflows.
  const float t = fast_reciprocal(fmaf(a, 0.5F, 1.0F));
  const float ratio =
      polynomial(0.5F * a * t, -0.058505595F, 0.18593454F, -0.14605185F, -0.025509847F,
                 -0.11788776F, 0.2145946F, 0.48626617F, -1.2567527F, 1.0F);
  const float square = a * a;
  // The exponential would magnify the square's rounding error a hundredfold.
  const float result = expf(-square) * (ratio * fmaf(t, fmaf(-a, a, square), t));
  return x < 0.0F ? 2.0F - result : result;
}

template <class Format>
GPUMEM_DEVICE float nextafter(float x, float toward) {
  if (is_nan(x) || is_nan(toward)) return x + toward;
  if (x == toward) return toward;
  if (x == 0.0F) return copysignf(Format::from_bits(1), toward);
  const u32 bits = Format::to_bits(x);
  return Format::from_bits((x < toward) == (x > 0.0F) ? bits + 1 : bits - 1);
}

// Rounds to nearest even. A narrower exponent has no subnormals.
template <class Format, u32 ExponentBits, u32 MantissaBits>
GPUMEM_DEVICE float reduce_precision(float x) {
  constexpr u32 kShift = Format::kMantissaBits;
  u32 bits = Format::to_bits(x) & ~kSignBit<Format>;
  if constexpr (MantissaBits < kShift) {
    constexpr u32 kUnit = 1U << (kShift - MantissaBits);
    bits = (bits + (kUnit / 2 - 1) + (bits / kUnit % 2)) & ~(kUnit - 1);
  }
  if constexpr (ExponentBits < Format::kExponentBits) {
    constexpr u32 kBias = (1U << (Format::kExponentBits - 1)) - 1;
    constexpr u32 kNewBias = (1U << (ExponentBits - 1)) - 1;
    if (bits >> kShift > kBias + kNewBias) bits = (2 * kBias + 1) << kShift;
    if (bits >> kShift <= kBias - kNewBias) bits = 0;
  }
  return is_nan(x) ? x : copysignf(Format::from_bits(bits), x);
}

// These built-ins have a long path for rare arguments, such as a huge angle. They are not inlined,
// because a copy for each of a thread's elements would take ten seconds to compile.
#define GPUMEM_NOT_INLINED(name, builtin)           \
  template <class... Floats>                        \
  __device__ __noinline__ float name(Floats... x) { \
    return builtin(x...);                           \
  }

GPUMEM_NOT_INLINED(acosh, acoshf)
GPUMEM_NOT_INLINED(asinh, asinhf)
GPUMEM_NOT_INLINED(atan2, atan2f)
GPUMEM_NOT_INLINED(cos, cosf)
GPUMEM_NOT_INLINED(erf_inv, erfinvf)
GPUMEM_NOT_INLINED(lgamma, lgammaf)
GPUMEM_NOT_INLINED(pow, powf)
GPUMEM_NOT_INLINED(fmod, fmodf)
GPUMEM_NOT_INLINED(sin, sinf)
GPUMEM_NOT_INLINED(tan, tanf)
#undef GPUMEM_NOT_INLINED

// Integers. Where C++ leaves a result undefined, these return what XLA does.

template <class T>
inline constexpr u32 kBits = 8 * sizeof(T);
template <class T>
inline constexpr bool kIsSigned = static_cast<T>(-1) < T{1};

template <class T>
GPUMEM_DEVICE u32 to_bits(T x) {
  return static_cast<u32>(x) & (~0U >> (32 - kBits<T>));
}

template <class T>
GPUMEM_DEVICE bool is_negative(T x) {
  return kIsSigned<T> && static_cast<i32>(x) < 0;
}

template <class T>
GPUMEM_DEVICE bool is_minus_one(T x) {
  return kIsSigned<T> && x == static_cast<T>(-1);
}

template <class T>
GPUMEM_DEVICE T max(T x, T y) {
  return x < y ? y : x;
}

template <class T>
GPUMEM_DEVICE T min(T x, T y) {
  return x < y ? x : y;
}

template <class T>
GPUMEM_DEVICE T abs(T x) {
  return is_negative(x) ? static_cast<T>(0U - to_bits(x)) : x;
}

template <class T>
GPUMEM_DEVICE T sign(T x) {
  return is_negative(x) ? static_cast<T>(-1) : static_cast<T>(x != 0);
}

template <class T>
GPUMEM_DEVICE T div(T x, T y) {
  if (y == 0) return static_cast<T>(-1);
  return is_minus_one(y) ? static_cast<T>(0U - to_bits(x)) : static_cast<T>(x / y);
}

template <class T>
GPUMEM_DEVICE T rem(T x, T y) {
  if (y == 0) return x;
  return is_minus_one(y) ? T{0} : static_cast<T>(x % y);
}

template <class T>
GPUMEM_DEVICE T clz(T x) {
  return static_cast<T>(__clz(static_cast<i32>(to_bits(x))) - (32 - kBits<T>));
}

template <class T>
GPUMEM_DEVICE T shift_left(T x, T y) {
  return static_cast<T>(to_bits(y) < kBits<T> ? to_bits(x) << to_bits(y) : 0);
}

template <class T>
GPUMEM_DEVICE T shift_right_logical(T x, T y) {
  return static_cast<T>(to_bits(y) < kBits<T> ? to_bits(x) >> to_bits(y) : 0);
}

// Repeats the top bit even of an unsigned type.
template <class T>
GPUMEM_DEVICE T shift_right_arithmetic(T x, T y) {
  const u32 fill = 0U - (to_bits(x) >> (kBits<T> - 1));
  return static_cast<T>(to_bits(shift_right_logical(static_cast<T>(to_bits(x) ^ fill), y)) ^ fill);
}

// Rounds toward zero and into range. NaN gives 0.
template <class T>
GPUMEM_DEVICE T saturate(float x) {
  constexpr u32 kAllOnes = ~0U >> (32 - kBits<T>);
  if constexpr (kIsSigned<T>) {
    constexpr i32 kMax = kAllOnes / 2;
    return static_cast<T>(min(max(__float2int_rz(x), -kMax - 1), kMax));
  } else {
    return static_cast<T>(min(__float2uint_rz(x), kAllOnes));
  }
}

}  // namespace gpumem::scalar
