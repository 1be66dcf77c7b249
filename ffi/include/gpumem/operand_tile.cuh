// The shared-memory layout of one K block of a matrix operand, which loaders write and tensor
// cores read.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/swizzle.cuh"

namespace gpumem {

enum class Operand : u8 { A, B };

// Which axis of an operand is contiguous: the contracted one, or the one that the result keeps.
enum class Major : u8 { K, MN };

// The tensor cores' 64-bit description of a swizzled matrix, in wgmma's encoding.
GPUMEM_CONSTEXPR u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes,
                                       u32 swizzle_bytes = kSwizzleRowBytes) {
  constexpr u32 kOffsetInCta = 0x3FFFF;  // Higher address bits hold the cluster rank.
  const u64 mode = 3 - swizzle_bytes / 64;
  return u64{(address & kOffsetInCta) >> 4} | u64{leading_bytes >> 4} << 16 |
         u64{stride_bytes >> 4} << 32 | mode << 62;
}

// `Extent` elements of M or N by `DepthBytes` of K. The contiguous axis is cut into panels that are
// `SwizzleBytes` wide, and each has a swizzled row for every element of the other axis. A TMA box
// fills rows of one panel.
template <Dtype Type, Major Order, u32 Extent, u32 SwizzleBytes = kSwizzleRowBytes,
          u32 DepthBytes = kSwizzleRowBytes>
struct alignas(kSwizzleAtomRows* SwizzleBytes) OperandTile {
  static constexpr Dtype kType = Type;
  static constexpr Major kOrder = Order;
  static constexpr u32 kExtent = Extent;
  static constexpr u32 kSwizzleBytes = SwizzleBytes;
  static constexpr u32 kBlockK = DepthBytes / size_of(Type);
  // One tensor-core instruction takes 32 bytes of K.
  static constexpr u32 kStepBytes = 32;
  static constexpr u32 kSteps = DepthBytes / kStepBytes;
  static constexpr u32 kPanelWidth = SwizzleBytes / size_of(Type);
  static constexpr u32 kPanelRows = Order == Major::K ? Extent : kBlockK;
  static constexpr u32 kPanels = (Order == Major::K ? kBlockK : Extent) / kPanelWidth;

  static_assert(SwizzleBytes == 32 || SwizzleBytes == 64 || SwizzleBytes == 128,
                "a swizzle is 32, 64 or 128 bytes wide");
  static_assert(DepthBytes > 0 && DepthBytes % (Order == Major::K ? SwizzleBytes : kStepBytes) == 0,
                "a K-major tile is whole swizzles deep, an MN-major one a multiple of 32 bytes");
  static_assert(Extent % (Order == Major::K ? kSwizzleAtomRows : kPanelWidth) == 0,
                "a K-major tile is a multiple of 8 elements wide, an MN-major one whole swizzles");

  // Describes the elements from `first` on, at K step `step`, of the tile at `address`. `first` is
  // a multiple of 8 in a K-major tile, and starts a panel in an MN-major one.
  static GPUMEM_CONSTEXPR u64 descriptor(u32 address, u32 first, u32 step) {
    const u32 byte = step * kStepBytes;
    const u32 offset =
        Order == Major::K
            ? first * SwizzleBytes + byte / SwizzleBytes * kPanelBytes + byte % SwizzleBytes
            : first * DepthBytes + byte / size_of(Type) * SwizzleBytes;
    // Adding last leaves one integer add per instruction; the address field cannot overflow.
    return matrix_descriptor(address, Order == Major::K ? 0 : kPanelBytes,
                             kSwizzleAtomRows * SwizzleBytes, SwizzleBytes) +
           (offset >> 4);
  }

  // Where a byte of a row lies in the tile, with `byte` counted along the whole contiguous axis.
  static GPUMEM_CONSTEXPR u32 offset_of(u32 row, u32 byte) {
    return byte / SwizzleBytes * kPanelBytes +
           Swizzle<SwizzleBytes / 64 + 1, 4, 3>::apply(row * SwizzleBytes + byte % SwizzleBytes);
  }

  // The same memory, for a product that contracts its other axis.
  GPUMEM_DEVICE const auto& transposed() const {
    constexpr Major kOther = Order == Major::K ? Major::MN : Major::K;
    using Other = OperandTile<Type, kOther, kBlockK, SwizzleBytes, Extent * size_of(Type)>;
    return *reinterpret_cast<const Other*>(this);
  }

  u8 rows[kPanels * kPanelRows][SwizzleBytes];

 private:
  static constexpr u32 kPanelBytes = kPanelRows * SwizzleBytes;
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
