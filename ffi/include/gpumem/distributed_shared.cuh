// Loads and stores in the shared memory of another CTA of the cluster (sm_90).
//
// Each takes a pointer into the caller's own shared memory, and reaches the same place in CTA
// `rank`. That CTA must have started, which a cluster barrier shows, and must not exit before the
// access is over. A value moves in pieces of its type's alignment, of at most 16 bytes.
//
// bulk_copy.cuh copies longer runs to a peer, and reduce.cuh reduces over a cluster.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/vector.cuh"

namespace gpumem {

namespace detail {

// A value, cut into the pieces that one instruction moves. The words are typed as floats, which
// they most often are, but may hold any bits.
template <class T>
struct PiecesOf {
  static constexpr u32 kBytes = gcd(alignof(T), 16);
  static constexpr u32 kCount = sizeof(T) / kBytes;
  using Piece = If<kBytes == 1, u8, If<kBytes == 2, u16, Vector<float, ceil_div(kBytes, 4)>>>;

  Piece pieces[kCount];
};

template <class Piece>
GPUMEM_DEVICE Piece load_cluster_piece(u32 address) {
  Piece p;
  if constexpr (sizeof(Piece) < 4) {
    u16 bits;
    asm volatile("ld.shared::cluster.u%2 %0, [%1];"
                 : "=h"(bits)
                 : "r"(address), GPUMEM_TEXT(decimal(8 * sizeof(Piece)))
                 : "memory");
    p = static_cast<Piece>(bits);
  } else if constexpr (sizeof(Piece) == 4) {
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(p[0]) : "r"(address) : "memory");
  } else if constexpr (sizeof(Piece) == 8) {
    asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];"
                 : "=f"(p[0]), "=f"(p[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(p[0]), "=f"(p[1]), "=f"(p[2]), "=f"(p[3])
                 : "r"(address)
                 : "memory");
  }
  return p;
}

template <class Piece>
GPUMEM_DEVICE void store_cluster_piece(u32 address, const Piece& p) {
  if constexpr (sizeof(Piece) < 4) {
    asm volatile("st.shared::cluster.u%2 [%0], %1;"
                 :
                 : "r"(address), "h"(u16{p}), GPUMEM_TEXT(decimal(8 * sizeof(Piece)))
                 : "memory");
  } else if constexpr (sizeof(Piece) == 4) {
    asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(address), "f"(p[0]) : "memory");
  } else if constexpr (sizeof(Piece) == 8) {
    asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};"
                 :
                 : "r"(address), "f"(p[0]), "f"(p[1])
                 : "memory");
  } else {
    asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "f"(p[0]), "f"(p[1]), "f"(p[2]), "f"(p[3])
                 : "memory");
  }
}

template <u32 Words>
GPUMEM_DEVICE void store_async_piece(u32 address, const Vector<float, Words>& p, u32 barrier) {
  if constexpr (Words == 1) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
                 :
                 : "r"(address), "r"(barrier), "f"(p[0])
                 : "memory");
  } else if constexpr (Words == 2) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
        :
        : "r"(address), "r"(barrier), "f"(p[0]), "f"(p[1])
        : "memory");
  } else {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
        "[%1];"
        :
        : "r"(address), "r"(barrier), "f"(p[0]), "f"(p[1]), "f"(p[2]), "f"(p[3])
        : "memory");
  }
}

}  // namespace detail

// It sees what that CTA wrote to its own shared memory before a cluster_sync_shared().
template <class T, class Target = detail::Target>
GPUMEM_DEVICE T load_from_cta(const T* source, u32 rank) {
  using Pieces = detail::PiecesOf<T>;
  using Piece = typename Pieces::Piece;
  const u32 address = shared_address_in_cta<Target>(source, rank);
  if constexpr (Pieces::kCount == 1) {
    return bit_cast<T>(detail::load_cluster_piece<Piece>(address));
  } else {
    Pieces value;
#pragma unroll
    for (u32 i = 0; i < Pieces::kCount; ++i) {
      value.pieces[i] = detail::load_cluster_piece<Piece>(address + i * Pieces::kBytes);
    }
    return bit_cast<T>(value);
  }
}

// That CTA sees the value after a cluster_sync(). cluster_sync_shared() does not publish it.
template <class T, class Target = detail::Target>
GPUMEM_DEVICE void store_to_cta(T* destination, const T& value, u32 rank) {
  using Pieces = detail::PiecesOf<T>;
  const u32 address = shared_address_in_cta<Target>(destination, rank);
  const auto cut = bit_cast<Pieces>(value);
#pragma unroll
  for (u32 i = 0; i < Pieces::kCount; ++i) {
    detail::store_cluster_piece(address + i * Pieces::kBytes, cut.pieces[i]);
  }
}

// Credits that CTA's `barrier` with sizeof(T) bytes once the value has landed, so the receiver
// expects those and waits, with no cluster barrier. The cluster has at least two CTAs.
template <class T, class Target = detail::Target>
GPUMEM_DEVICE void store_async_to_cta(T* destination, const T& value, Mbarrier& barrier, u32 rank) {
  static_assert(alignof(T) >= 4, "st.async needs a type that is aligned to at least 4 bytes");
  using Pieces = detail::PiecesOf<T>;
  const u32 address = shared_address_in_cta<Target>(destination, rank);
  const u32 credited = shared_address_in_cta<Target>(&barrier, rank);
  const auto cut = bit_cast<Pieces>(value);
#pragma unroll
  for (u32 i = 0; i < Pieces::kCount; ++i) {
    detail::store_async_piece(address + i * Pieces::kBytes, cut.pieces[i], credited);
  }
}

}  // namespace gpumem
