// What every header needs. The library includes no standard or CUDA header: NVRTC ships none of
// the former, and libcu++ alone would double the time to compile a kernel.
#pragma once

#define GPUMEM_DEVICE __device__ __forceinline__
#define GPUMEM_CONSTEXPR __host__ __device__ constexpr

namespace gpumem {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;

inline constexpr u32 kWarpSize = 32;
inline constexpr u32 kWarpsPerWarpgroup = 4;
inline constexpr u32 kWarpgroupSize = kWarpsPerWarpgroup * kWarpSize;

// Tensor cores read F32 operands as TF32.
enum class Dtype : u8 { BF16, F16, F32 };

GPUMEM_CONSTEXPR u32 size_of(Dtype dtype) { return dtype == Dtype::F32 ? 4 : 2; }

GPUMEM_CONSTEXPR u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

GPUMEM_CONSTEXPR u32 gcd(u32 a, u32 b) { return b == 0 ? a : gcd(b, a % b); }

}  // namespace gpumem
