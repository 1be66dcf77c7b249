// The shared-memory layout of one K block of a matrix operand, which loaders write and tensor
// cores read.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/swizzle.cuh"

namespace gpumem {

enum class Operand : u8 { A, B };

// Which axis of an operand is contiguous: the contracted one, or the one that the result keeps.
enum class Major : u8 { K, MN };

// The tensor cores' 64-bit description of a matrix with a 128-byte swizzle, in wgmma's encoding.
GPUMEM_CONSTEXPR u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes) {
  constexpr u32 kOffsetInCta = 0x3FFFF;  // Higher address bits hold the cluster rank.
  constexpr u64 kSwizzle128B = 1ULL << 62;
  return u64{(address & kOffsetInCta) >> 4} | u64{leading_bytes >> 4} << 16 |
         u64{stride_bytes >> 4} << 32 | kSwizzle128B;
}

// `Extent` elements of M or N by 128 bytes of K, as `Extent` swizzled rows of 128 bytes.
//   K-major:   row r holds the whole K block of element r.
//   MN-major:  each 64 elements make a panel, whose row k holds those elements at that k.
template <Dtype Type, Major Order, u32 Extent>
struct alignas(kSwizzleAtomBytes) OperandTile {
  static constexpr Dtype kType = Type;
  static constexpr Major kOrder = Order;
  static constexpr u32 kExtent = Extent;
  static constexpr u32 kBlockK = kSwizzleRowBytes / size_of(Type);
  // One tensor-core instruction takes 32 bytes of K.
  static constexpr u32 kStepBytes = 32;
  static constexpr u32 kSteps = kSwizzleRowBytes / kStepBytes;

  static_assert(Extent % (Order == Major::K ? kSwizzleAtomRows : kBlockK) == 0,
                "a K-major tile is a multiple of 8 elements wide, an MN-major one of 64");

  // Describes the elements from `first` on, at K step `step`, of the tile at `address`.
  static GPUMEM_CONSTEXPR u64 descriptor(u32 address, u32 first, u32 step) {
    constexpr u32 kPanelBytes = Order == Major::K ? 0 : kBlockK * kSwizzleRowBytes;
    constexpr u32 kStepStride =
        Order == Major::K ? kStepBytes : kBlockK / kSteps * kSwizzleRowBytes;
    // Adding last leaves one integer add per instruction; the address field cannot overflow.
    return matrix_descriptor(address, kPanelBytes, kSwizzleAtomBytes) +
           ((first * kSwizzleRowBytes + step * kStepStride) >> 4);
  }

  u8 rows[Extent][kSwizzleRowBytes];
};

// One K block of both operands. A pipeline stage holds one, or a group of `k_group_size`.
template <class TileA, class TileB>
struct OperandStage {
  static_assert(TileA::kType == TileB::kType || (is_fp8(TileA::kType) && is_fp8(TileB::kType)),
                "both operands have one dtype, or two of fp8");
  using A = TileA;
  using B = TileB;

  A a;
  B b;
};

namespace detail {

template <Dtype A, Dtype B>
GPUMEM_CONSTEXPR void check_operand_types() {
  static_assert((A <= Dtype::F32 && A == B) || (is_fp8(A) && is_fp8(B)),
                "the operands are BF16, F16 or F32, and alike, or each is E4M3 or E5M2");
}

template <u32 Buffers, u32 KGroupSize, u32 Stages>
GPUMEM_CONSTEXPR void check_k_groups() {
  static_assert(KGroupSize >= 1 && Buffers % KGroupSize == 0,
                "k_group_size must divide the number of buffers");
  static_assert(Buffers == Stages * KGroupSize,
                "the pipeline needs one stage for each k_group_size buffers");
}

}  // namespace detail

}  // namespace gpumem
