// The arrays of a fused epilogue, and applying it to a few elements of a row.
//
// `Config::Function` is generated from the user's epilogue. It takes two neighbouring elements of
// each of `kProducts` products and, as bits, of each of `kOperands` operands. It gives the words in
// which those two elements of each of `kResults` results are stored.
#pragma once

#include "gemm/global_array.cuh"
#include "gpumem/common.cuh"
#include "gpumem/store.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

// What is known of an operand when the kernel is compiled.
struct OperandForm {
  u32 bytes;
  bool along_m;
  bool along_n;
  u32 batch_axes;
};

// The first `kTmaOperands` of `Config::kForms` arrive by TMA. C++ has no empty array, so both lists
// of operands have a spare entry. The partial results of any reductions follow the matrices.
template <class Config>
struct FusedArrays {
  GlobalArray results[Config::kResults + Config::kReductions];
  GlobalArray operands[Config::kOperands + 1];
};

// What a kernel writes to: `Plain`, unless it has an epilogue.
template <class Config, class Plain>
using DestinationOf = detail::If<Config::kFused, FusedArrays<Config>, Plain>;

template <u32 Bytes>
using Unsigned = detail::If<Bytes == 4, u32, detail::If<Bytes == 2, u16, u8>>;

// The bits of `Width` neighbouring elements, which are aligned to their total size.
template <u32 Bytes, u32 Width>
GPUMEM_DEVICE void load_bits(u32* bits, const u8* source) {
  const auto elements = *reinterpret_cast<const Vector<Unsigned<Bytes>, Width>*>(source);
#pragma unroll
  for (u32 i = 0; i < Width; ++i) bits[i] = elements[i];
}

// Applies the epilogue to the elements at `first` and after it.
template <class Config, u32 Count>
GPUMEM_DEVICE void apply_to_pair(const float (&sums)[Config::kProducts][Count],
                                 const u32 (&bits)[Config::kOperands + 1][Count], u32 first,
                                 u32* words) {
  float products[Config::kProducts][2];
  u32 operands[Config::kOperands + 1][2] = {};
#pragma unroll
  for (u32 i = 0; i < 2; ++i) {
    const u32 element = (first + i) % Count;  // A lone element is paired with itself.
#pragma unroll
    for (u32 j = 0; j < Config::kProducts; ++j) products[j][i] = sums[j][element];
#pragma unroll
    for (u32 j = 0; j != Config::kOperands; ++j) operands[j][i] = bits[j][element];
  }
  Config::Function::apply(products, operands, words);
}

// Applies the epilogue to `Count` elements. Each `Stored` gets one result's, packed in `words`.
template <class Config, u32 Count, class Stored>
GPUMEM_DEVICE void apply_epilogue(const float (&sums)[Config::kProducts][Count],
                                  const u32 (&bits)[Config::kOperands + 1][Count],
                                  Stored (&results)[Config::kResults]) {
  constexpr u32 kWordsPerPair = size_of(Config::kResultType) / 2;
#pragma unroll
  for (u32 first = 0; first < Count; first += 2) {
    u32 words[Config::kResults * kWordsPerPair];
    apply_to_pair<Config>(sums, bits, first, words);
#pragma unroll
    for (u32 i = 0; i < Config::kResults * kWordsPerPair; ++i) {
      results[i / kWordsPerPair].words[first / 2 * kWordsPerPair + i % kWordsPerPair] = words[i];
    }
  }
}

// Reads `Width` elements of a row from each operand, from the one at `Index` on. Loops over
// compile-time indices recurse, because NVRTC 13.0 takes a generic lambda for host code.
template <u32 Index, class Config, u32 Width>
GPUMEM_DEVICE void read_elements(u32 (&bits)[Config::kOperands + 1][Width],
                                 const FusedArrays<Config>& arrays, const WorkTile& tile, u32 row,
                                 u32 column) {
  if constexpr (Index < Config::kOperands) {
    constexpr OperandForm kForm = Config::kForms[Index];
    const u8* source = arrays.operands[Index].strided.at(
        tile, kForm.along_m ? row : 0, kForm.along_n ? u64{column} * kForm.bytes : 0);
    load_bits<kForm.bytes, kForm.along_n ? Width : 1>(bits[Index], source);
#pragma unroll
    for (u32 i = kForm.along_n ? Width : 1; i != Width; ++i) bits[Index][i] = bits[Index][0];
    read_elements<Index + 1>(bits, arrays, tile, row, column);
  }
}

// Applies the epilogue to each product's `Width` sums in one row, and stores the results. Kernels
// that split K use it.
template <class Config, u32 Width, u32 Products>
GPUMEM_DEVICE void finish_elements(const FusedArrays<Config>& arrays,
                                   const Vector<float, Width> (&sums)[Products],
                                   const WorkTile& tile, u32 row, u32 column) {
  static_assert(Config::kProducts == Products && Config::kTmaOperands == 0);
  u32 bits[Config::kOperands + 1][Width];
  read_elements<0>(bits, arrays, tile, row, column);

  float products[Products][Width];
#pragma unroll
  for (u32 i = 0; i < Products * Width; ++i)
    products[i / Width][i % Width] = sums[i / Width][i % Width];

  constexpr u32 kBytes = size_of(Config::kResultType);
  constexpr u32 kWords = round_up(Width, 2) * kBytes / 4;
  using Elements = Vector<Unsigned<kBytes>, Width>;
  struct {
    u32 words[kWords];
  } results[Config::kResults];
  apply_epilogue<Config>(products, bits, results);
#pragma unroll
  for (u32 j = 0; j < Config::kResults; ++j) {
    Elements elements;
    memcpy(&elements, results[j].words, sizeof(elements));
    u8* destination = arrays.results[j].strided.at(tile, row, u64{column} * kBytes);
    store(reinterpret_cast<Elements*>(destination), elements);
  }
}

}  // namespace gpumem::kernels
