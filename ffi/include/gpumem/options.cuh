// The options that primitives share, and how PTX spells them.
#pragma once

#include "gpumem/address_space.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"

namespace gpumem {

// How long the caches should keep what an instruction touches.
enum class CacheEviction : u8 {
  EVICT_NORMAL = 0,
  EVICT_FIRST = 1,
  EVICT_LAST = 2,
  EVICT_UNCHANGED = 3,
  NO_ALLOCATE = 4,
};

enum class Consistency : u8 { WEAK = 0, RELAXED = 1, ACQUIRE = 2, RELEASE = 3 };

// The threads that a Consistency other than WEAK orders against.
enum class Scope : u8 { CTA, CLUSTER, GPU, SYSTEM };

// What a copy leaves beyond an edge of its source. NONE leaves the destination as it was.
enum class Fill : u8 {
  NONE = 0,
  ZERO = 1,
  NOT_A_NUMBER = 2,
#ifndef NAN  // <math.h>, which nvcc always includes, takes the name.
  NAN = NOT_A_NUMBER,
#endif
};

enum class ReduceOp : u8 { ADD = 0, MIN = 1, MAX = 2, AND = 3, OR = 4, XOR = 5 };

namespace detail {

GPUMEM_CONSTEXPR PtxText spell(AddressSpace space) {
  return name_of(space, "", ".shared", ".global", ".const");
}

GPUMEM_CONSTEXPR PtxText spell(CacheEviction eviction) {
  return name_of(eviction, "evict_normal", "evict_first", "evict_last", "evict_unchanged",
                 "no_allocate");
}

GPUMEM_CONSTEXPR PtxText spell(Consistency consistency, Scope scope) {
  return name_of(consistency, ".weak", ".relaxed", ".acquire", ".release") +
         only_if(consistency != Consistency::WEAK,
                 name_of(scope, ".cta", ".cluster", ".gpu", ".sys"));
}

GPUMEM_CONSTEXPR PtxText spell(ReduceOp op) {
  return name_of(op, ".add", ".min", ".max", ".and", ".or", ".xor");
}

GPUMEM_CONSTEXPR bool is_bitwise(ReduceOp op) { return op >= ReduceOp::AND; }

// Bitwise reductions take untyped operands.
GPUMEM_CONSTEXPR PtxText spell(Dtype type, ReduceOp op = ReduceOp::ADD) {
  if (is_bitwise(op)) return ".b" + decimal(8 * size_of(type));
  return name_of(type, ".bf16", ".f16", ".f32", ".f64", ".s32", ".u32", ".s64", ".u64", ".e4m3",
                 ".e5m2");
}

GPUMEM_CONSTEXPR bool is_l2_prefetch(u32 bytes) {
  return bytes == 0 || bytes == 64 || bytes == 128 || bytes == 256;
}

GPUMEM_CONSTEXPR PtxText spell_l2_prefetch(u32 bytes) {
  return only_if(bytes != 0, ".L2::" + decimal(bytes) + "B");
}

// The pairs that every kind of hardware reduction refuses.
template <ReduceOp Op, Dtype Type>
GPUMEM_CONSTEXPR void check_reduction() {
  static_assert(!is_bitwise(Op) || is_integer(Type), "AND, OR and XOR need an integer dtype");
  static_assert(Op != ReduceOp::ADD || Type != Dtype::S64,
                "ADD has no S64 form; U64 gives the same bits");
  static_assert(
      (Op != ReduceOp::MIN && Op != ReduceOp::MAX) || (Type != Dtype::F32 && Type != Dtype::F64),
      "MIN and MAX have no F32 or F64 form");
}

}  // namespace detail

// The 64-bit operand of `.L2::cache_hint`.
template <CacheEviction Eviction>
GPUMEM_DEVICE u64 l2_cache_policy() {
  static_assert(Eviction != CacheEviction::NO_ALLOCATE, "L2 has no NO_ALLOCATE policy");
  u64 policy;
  asm("createpolicy.fractional.L2::%1.b64 %0;"
      : "=l"(policy)
      : GPUMEM_TEXT(detail::spell(Eviction)));
  return policy;
}

}  // namespace gpumem
