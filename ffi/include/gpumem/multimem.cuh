// Accesses to an address that several GPUs map to their own copies (sm_90; fp8 needs sm_100a).
//
// An access is 4, 8 or 16 bytes of packed elements. Integers and F64 go one at a time.
//
// A kernel that also reaches a copy through its ordinary address calls fence_proxy_alias between
// the two kinds of access.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/options.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

namespace detail {

template <Dtype Type, u32 Words, class Target>
GPUMEM_CONSTEXPR PtxText multimem_type(ReduceOp op) {
  require_sm90<Target>();
  if constexpr (size_of(Type) == 1) require_sm100a<Target>();
  static_assert(Words == 1 || Words == 2 || Words == 4, "multimem moves 1, 2 or 4 words");
  constexpr bool kScalar = is_integer(Type) || Type == Dtype::F64;
  static_assert(!kScalar || Words * sizeof(u32) == size_of(Type),
                "multimem moves integers and F64 one at a time");
  if (size_of(Type) == 8) return spell(Type, op);
  return only_if(Words > 1, ".v" + decimal(Words)) + spell(Type, op) +
         only_if(size_of(Type) < 4, "x" + decimal(4 / size_of(Type)));
}

}  // namespace detail

// Reduces over every copy. `WideSum` adds 16-bit floats in F32, and fp8 in F16.
template <ReduceOp Op, Dtype Type, u32 Words, Consistency Order = Consistency::RELAXED,
          Scope Among = Scope::SYSTEM, bool WideSum = false, class Target = detail::Target>
GPUMEM_DEVICE Vector<u32, Words> multimem_ld_reduce(const void* source) {
  detail::check_reduction<Op, Type>();
  static_assert(Order != Consistency::RELEASE, "a load cannot be RELEASE");
  static_assert(!WideSum || (Op == ReduceOp::ADD && size_of(Type) < 4),
                "only ADD of 16-bit floats or fp8 has a wider accumulator");
  constexpr detail::PtxText kQualifiers =
      detail::spell(Order, Among) + ".global" + detail::spell(Op) +
      detail::only_if(WideSum, size_of(Type) == 2 ? ".acc::f32" : ".acc::f16") +
      detail::multimem_type<Type, Words, Target>(Op);
  const u64 address = global_address(source);
  Vector<u32, Words> w;
  if constexpr (size_of(Type) == 8) {
    u64 value;
    asm volatile("multimem.ld_reduce%2 %0, [%1];"
                 : "=l"(value)
                 : "l"(address), GPUMEM_TEXT(kQualifiers)
                 : "memory");
    w = bit_cast<Vector<u32, Words>>(value);
  } else if constexpr (Words == 1) {
    asm volatile("multimem.ld_reduce%2 %0, [%1];"
                 : "=r"(w[0])
                 : "l"(address), GPUMEM_TEXT(kQualifiers)
                 : "memory");
  } else if constexpr (Words == 2) {
    asm volatile("multimem.ld_reduce%3 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "l"(address), GPUMEM_TEXT(kQualifiers)
                 : "memory");
  } else {
    asm volatile("multimem.ld_reduce%5 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address), GPUMEM_TEXT(kQualifiers)
                 : "memory");
  }
  return w;
}

// Writes every copy.
template <Dtype Type, Consistency Order = Consistency::RELAXED, Scope Among = Scope::SYSTEM,
          class Target = detail::Target, u32 Words>
GPUMEM_DEVICE void multimem_st(void* destination, const Vector<u32, Words>& w) {
  static_assert(Order != Consistency::ACQUIRE, "a store cannot be ACQUIRE");
  constexpr detail::PtxText kQualifiers = detail::spell(Order, Among) + ".global" +
                                          detail::multimem_type<Type, Words, Target>(ReduceOp::ADD);
  const u64 address = global_address(destination);
  if constexpr (size_of(Type) == 8) {
    asm volatile("multimem.st%0 [%1], %2;" ::GPUMEM_TEXT(kQualifiers), "l"(address),
                 "l"(bit_cast<u64>(w))
                 : "memory");
  } else if constexpr (Words == 1) {
    asm volatile("multimem.st%0 [%1], %2;" ::GPUMEM_TEXT(kQualifiers), "l"(address), "r"(w[0])
                 : "memory");
  } else if constexpr (Words == 2) {
    asm volatile("multimem.st%0 [%1], {%2, %3};" ::GPUMEM_TEXT(kQualifiers), "l"(address),
                 "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
    asm volatile("multimem.st%0 [%1], {%2, %3, %4, %5};" ::GPUMEM_TEXT(kQualifiers), "l"(address),
                 "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  }
}

}  // namespace gpumem
