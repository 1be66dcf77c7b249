// What the test kernels share.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/options.cuh"

using namespace gpumem;
using enum CacheEviction;

constexpr u8 kPoisonByte = 0xA5;
constexpr u32 kTileBytes = 8192;

// Calls body<value>(), for a value from `First` to `Last`.
template <auto First, auto Last, class Body>
GPUMEM_DEVICE void with_constant(u32 value, Body body) {
  if (value == static_cast<u32>(First)) {
    body.template operator()<First>();
  } else if constexpr (First != Last) {
    with_constant<static_cast<decltype(First)>(static_cast<u32>(First) + 1), Last>(value, body);
  }
}

template <class Body>
GPUMEM_DEVICE void with_eviction(u32 eviction, Body body) {
  with_constant<EVICT_NORMAL, EVICT_UNCHANGED>(eviction, body);
}

// Long enough that a warp which did not wait for this one would be far ahead.
GPUMEM_DEVICE void fall_behind(u32 steps) {
  const long long until = clock64() + steps * 100'000LL;
  while (clock64() < until) {
  }
  __syncwarp();
}

// Every thread of the block calls the methods.
struct alignas(1024) Tile {
  // Shared memory could still hold the last test's right answer.
  GPUMEM_DEVICE void poison() {
    for (u32 i = threadIdx.x; i < kTileBytes; i += blockDim.x) bytes[i] = kPoisonByte;
  }

  GPUMEM_DEVICE void write_to(u8* out) const {
    for (u32 i = threadIdx.x; i < kTileBytes; i += blockDim.x) out[i] = bytes[i];
  }

  u8 bytes[kTileBytes];
};
