// What scalar_math.cuh and the generated code take from CUDA, for the host.
#pragma once

#include <math.h>

#include <bit>

#define __host__
#define __device__
#define __forceinline__ inline
#define __noinline__

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __float2int_rz(float x) { return isnan(x) ? 0 : fmin(fmax(x, -0x1p31), 0x1p31 - 1); }
inline unsigned __float2uint_rz(float x) { return fmin(fmax(x, 0.0), 0x1p32 - 1); }
inline float rsqrtf(float x) { return 1 / sqrt(double{x}); }

inline float erfinvf(float y) {
  if (!(fabsf(y) < 1)) return fabsf(y) == 1 ? y * INFINITY : NAN;
  double x = y;
  for (int i = 0; i < 30 && y != 0; ++i) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;
  return x;
}

namespace gpumem {

inline constexpr float kLog2e = M_LOG2E;

inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

inline float fast_exp2(float x) { return flushed(exp2f(x)); }
inline float fast_log2(float x) { return log2f(flushed(x)); }

// Truncates, to be off by up to the one ulp that PTX allows.
inline float fast_reciprocal(float x) {
  const double exact = 1.0 / flushed(x);
  const float nearest = exact;
  return flushed(fabsf(nearest) > fabs(exact) ? nextafterf(nearest, 0) : nearest);
}

}  // namespace gpumem

namespace gpumem::scalar::ptx {

inline float sqrt(float x) { return sqrtf(x); }
// Errs by as much as PTX allows.
inline float coarse_tanh(float x) { return tanhf(x) * (1 - 0x1p-11F); }
inline float div(float x, float y) { return x / y; }
inline float max(float x, float y) { return isnan(x) || x > y || (x == y && signbit(y)) ? x : y; }
inline float min(float x, float y) { return -max(-x, -y); }

inline unsigned to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned to_f16(float x) { return std::bit_cast<unsigned short>(_Float16(x)); }
inline float from_bf16(unsigned short bits) { return __uint_as_float(unsigned{bits} << 16); }
inline float from_f16(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
inline unsigned to_bf16x2(float x, float y) { return to_bf16(x) | to_bf16(y) << 16; }
inline unsigned to_f16x2(float x, float y) { return to_f16(x) | to_f16(y) << 16; }

// Rounding twice does no harm to a lone sum or product, which is all that these are used for.
template <auto From, auto To>
unsigned packed_fma(unsigned x, unsigned y, unsigned z) {
  return To(fmaf(From(x), From(y), From(z)), fmaf(From(x >> 16), From(y >> 16), From(z >> 16)));
}

inline constexpr auto fma_bf16x2 = packed_fma<from_bf16, to_bf16x2>;
inline constexpr auto fma_f16x2 = packed_fma<from_f16, to_f16x2>;

}  // namespace gpumem::scalar::ptx
