// The warp-wide matrix multiply of cards without wgmma or tcgen05 (sm_80), and its operands.
#pragma once

#include "gpumem/common.cuh"
#include "gpumem/detail/ptx_text.cuh"
#include "gpumem/operand_tile.cuh"
#include "gpumem/shared_memory.cuh"
#include "gpumem/swizzle.cuh"
#include "gpumem/warp.cuh"

namespace gpumem {

// 16 elements of M or N by 32 bytes of K, in one warp's registers.
template <Operand Side>
struct MmaFragment {
  // Reads the elements from `first` on, at K step `step`, of the OperandTile at `address`.
  template <class Tile>
  GPUMEM_DEVICE void load(u32 address, u32 first, u32 step) {
    // Each eight lanes name the rows of one quarter. The order is the one that mma_sync needs.
    const u32 lane = lane_index();
    const u32 upper_mn = lane / (Side == Operand::A ? 8 : 16) % 2;
    const u32 upper_k = lane / (Side == Operand::A ? 16 : 8) % 2;
    u32 row = lane % 8;
    u32 byte = 0;
    if constexpr (Tile::kOrder == Major::K) {
      row += first + upper_mn * 8;
      byte = step * Tile::kStepBytes + upper_k * 16;
    } else {
      static_assert(size_of(Tile::kType) == 2, "ldmatrix transposes only 16-bit types");
      row += first / Tile::kBlockK * Tile::kBlockK + step * 16 + upper_k * 8;
      byte = (first % Tile::kBlockK + upper_mn * 8) * 2;
    }
    // Swizzling only what differs within an atom leaves the rest a constant offset.
    const u32 in_atom = Swizzle128B::apply(lane % 8 * kSwizzleRowBytes + byte);
    load_matrix_x4<Tile::kOrder == Major::MN>(
        words, address + in_atom + (row - lane % 8) * kSwizzleRowBytes);
  }

  // The tensor cores would truncate float32, which doubles the error and biases it.
  GPUMEM_DEVICE void round_to_tf32() {
#pragma unroll
    for (u32& word : words) asm volatile("cvt.rna.tf32.f32 %0, %0;" : "+r"(word));
  }

  u32 words[4];
};

// Adds a * b to 16 by 8 sums: four values in each lane, laid out like a WgmmaAccumulator's. `a` is
// laid out like a step of a RegisterOperand, and the words of B are two matrices of ldmatrix.
template <Dtype Type>
// NOLINTNEXTLINE(readability-non-const-parameter): the asm writes to it.
GPUMEM_DEVICE void mma_sync_n8(float* sums, const u32 (&a)[4], u32 b_low, u32 b_high) {
  static_assert(Type <= Dtype::F32, "the operands are BF16, F16 or F32");
  constexpr detail::PtxText kForm =
      detail::name_of(Type, "m16n8k16.row.col.f32.bf16.bf16", "m16n8k16.row.col.f32.f16.f16",
                      "m16n8k8.row.col.f32.tf32.tf32");
  asm volatile(
      "mma.sync.aligned.%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high), GPUMEM_TEXT(kForm));
}

// The same for 16 by 16 sums, with eight values in each lane.
template <Dtype Type>
GPUMEM_DEVICE void mma_sync(float* sums, const MmaFragment<Operand::A>& a,
                            const MmaFragment<Operand::B>& b) {
  mma_sync_n8<Type>(sums, a.words, b.words[0], b.words[1]);
  mma_sync_n8<Type>(sums + 4, a.words, b.words[2], b.words[3]);
}

}  // namespace gpumem
