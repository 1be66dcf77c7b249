// A fused epilogue on Hopper that also reduces values along rows or columns.
//
// Each warp reduces its own share of a tile, first within each lane and then across lanes, and
// writes the partial results to a place of their own. So no warp waits for another, and the order
// of the additions is fixed. XLA merges the parts.
//
// After the words of the matrices, `Config::Function` gives two for each reduction's argument.
#pragma once

#include "gemm/fused_arrays.cuh"
#include "gemm/hopper_parts.cuh"
#include "gemm/reducers.cuh"
#include "gpumem/common.cuh"
#include "gpumem/warp.cuh"
#include "gpumem/wgmma.cuh"
#include "gpumem/work_tile.cuh"

namespace gpumem::kernels {

struct ReductionForm {
  Reduce kind;
  bool along_n;
  u32 argument;  // Its place among the reductions' arguments. A PICK's index has the next one.
};

template <class Config>
class HopperReducingEpilogue : public HopperFusedEpilogue<Config> {
  using Base = HopperFusedEpilogue<Config>;
  using Consumers = HopperConsumers<Config>;
  using Base::kValues, Base::kMatrices, Base::column_of, Base::rows_, Base::columns_;
  using typename Base::Chunk, typename Base::Sums;

  static constexpr u32 kSlabs = Consumers::kSlabs;
  static constexpr u32 kColumns = Config::kTileN / Config::kProducts;
  // A strip is the chunks that lie below each other, one in each slab.
  static constexpr u32 kStrips = Base::kChunks / kSlabs;
  // A lane holds two rows of a chunk, and this many columns.
  static constexpr u32 kOwnColumns = kValues / 2;
  static constexpr u32 kWordsPerPair = size_of(Config::kResultType) / 2;
  static constexpr u32 kMatrixWords = Config::kResults * kWordsPerPair;
  static constexpr ReductionForm kLast = Config::kReduced[Config::kReductions - 1];
  static constexpr u32 kArguments = kLast.argument + (kLast.kind == Reduce::PICK ? 2 : 1);

  using Bits = u32[Config::kOperands + 1][kValues];
  using Arguments = u32[kArguments][kValues];
  // For each reduction, a lane's rows of the tile or its columns of the current strip.
  using Lines = Partial[Config::kReductions][kOwnColumns];
  static_assert(2 * kSlabs <= kOwnColumns);

  // Where a lane's first value of a chunk lies in the result.
  struct Place {
    u32 row;
    u32 column;
  };

  // The axis that is reduced: the index of a lane's first value, the axis's size, and `overlap_of`.
  struct Span {
    u32 first;
    u32 size;
    u32 overlap;
  };

 public:
  using Base::Base;

  // An operand that is constant along rows is read once, while the main loop hides the wait.
  GPUMEM_DEVICE void expect(const WorkTile& tile) {
    Base::expect(tile);
    read_row_operands(tile);
  }

  GPUMEM_DEVICE void take(const Consumers::Accumulators& accumulators, const WorkTile& tile) {
    constexpr u32 kUnroll = Base::kLoops ? 1 : kStrips;
    const auto values_of = [&](u32 slab) { return accumulators[slab].values; };
    Lines lines;
    clear<true>(lines);
#pragma unroll kUnroll
    for (u32 strip = 0; strip < kStrips; ++strip) {
      if (!this->is_inside(tile, strip * kSlabs)) break;
      clear<false>(lines);
      Bits bits;
#pragma unroll
      for (u32 slab = 0; slab < kSlabs; ++slab) {
        Sums sums;
        Base::select_chunk(sums, values_of, strip * kSlabs + slab);
        if (this->is_inside(tile, strip * kSlabs + slab))
          finish(lines, bits, tile, strip, slab, sums);
      }
      write_partials<false>(lines, tile, strip);
    }
    if (this->is_inside(tile, 0)) write_partials<true>(lines, tile, 0);
  }

 private:
  // From a lane's first row or column of a chunk to its others.
  static GPUMEM_CONSTEXPR u32 row_offset(u32 own_row) { return own_row * 8; }
  static GPUMEM_CONSTEXPR u32 column_offset(u32 own_column) {
    return own_column / 2 * 8 + own_column % 2;
  }
  static GPUMEM_CONSTEXPR u32 value_at(u32 own_row, u32 own_column) {
    return own_column / 2 * 4 + own_row * 2 + own_column % 2;
  }

  GPUMEM_DEVICE Place place_of(const WorkTile& tile, u32 chunk) const {
    return {tile.m + this->row_in_tile(chunk) + lane_index() / 4,
            tile.n + column_of(chunk) + lane_index() % 4 * 2};
  }

  // How many of a strip's first columns the strip before it has too. It is a multiple of 8, so a
  // lane can compare its own offsets with it.
  static GPUMEM_CONSTEXPR u32 overlap_of(u32 strip) {
    return strip * Chunk::kColumns - column_of(strip * kSlabs);
  }

  GPUMEM_DEVICE void finish(Lines& lines, Bits& bits, const WorkTile& tile, u32 strip, u32 slab,
                            Sums& sums) {
    const u32 chunk = strip * kSlabs + slab;
    read_operands<kMatrices>(bits, tile, chunk, slab);
    this->read_matrices(bits, chunk);
    Chunk rounded[Config::kResults + 1];  // C++ has no empty array.
    Arguments arguments;
    // Only the picks' indices are kept from this call, and they do not depend on the sums.
    apply({}, bits, rounded, arguments);
    // Few chunks have an edge or a picked element, so the others get code without those tests.
    if (__any_sync(~0U, needs_care(arguments, tile, strip, slab))) [[unlikely]] {
      hide_from_the_compiler(sums);
      apply(sums, bits, rounded, arguments);
      accumulate<true>(lines, arguments, tile, strip, slab);
    } else {
      apply(sums, bits, rounded, arguments);
      accumulate<false>(lines, arguments, tile, strip, slab);
    }
    this->store_results(rounded, tile, chunk);
  }

  // If both branches shared one call of `apply`, all of its values would need registers at once.
  static GPUMEM_DEVICE void hide_from_the_compiler(Sums& sums) {
#pragma unroll
    for (u32 i = 0; i < Config::kProducts * kValues; ++i) {
      asm volatile("" : "+f"(sums[i / kValues][i % kValues]));
    }
  }

  static GPUMEM_DEVICE void apply(const Sums& sums, const Bits& bits, Chunk* rounded,
                                  Arguments& arguments) {
#pragma unroll
    for (u32 first = 0; first < kValues; first += 2) {
      u32 words[kMatrixWords + 2 * kArguments];
      apply_to_pair<Config>(sums, bits, first, words);
#pragma unroll
      for (u32 i = 0; i != kMatrixWords; ++i) {
        rounded[i / kWordsPerPair].words[first / 2 * kWordsPerPair + i % kWordsPerPair] = words[i];
      }
#pragma unroll
      for (u32 i = 0; i < 2 * kArguments; ++i) {
        arguments[i / 2][first + i % 2] = words[kMatrixWords + i];
      }
    }
  }

  // Whether the chunk has elements that some reduction must leave out, or one that is picked.
  template <u32 Index = 0>
  GPUMEM_DEVICE bool needs_care(const Arguments& arguments, const WorkTile& tile, u32 strip,
                                u32 slab) const {
    constexpr ReductionForm kForm = Config::kReduced[Index];
    const u32 row = tile.m + this->row_in_tile(slab);
    const u32 column = tile.n + column_of(strip * kSlabs);
    bool needs = false;
    if constexpr (kForm.kind != Reduce::PICK) {
      needs = kForm.along_n ? overlap_of(strip) != 0 || column + Chunk::kColumns > columns_
                            : row + Chunk::kRows > rows_;
    } else {
      const u32* indices = arguments[kForm.argument + 1];
#pragma unroll
      for (u32 line = 0; line < (kForm.along_n ? 2 : kOwnColumns); ++line) {
        needs |= kForm.along_n ? indices[value_at(line, 0)] - column < Chunk::kColumns
                               : indices[value_at(0, line)] - row < Chunk::kRows;
      }
    }
    if constexpr (Index + 1 < Config::kReductions) {
      needs |= needs_care<Index + 1>(arguments, tile, strip, slab);
    }
    return needs;
  }

  template <bool WithCare, u32 Index = 0>
  GPUMEM_DEVICE void accumulate(Lines& lines, const Arguments& arguments, const WorkTile& tile,
                                u32 strip, u32 slab) const {
    constexpr ReductionForm kForm = Config::kReduced[Index];
    const Place place = place_of(tile, strip * kSlabs + slab);
    const Span span =
        kForm.along_n ? Span{place.column, columns_, overlap_of(strip)} : Span{place.row, rows_, 0};
#pragma unroll
    for (u32 line = 0; line < (kForm.along_n ? 2 : kOwnColumns); ++line) {
      Partial& total = lines[Index][kForm.along_n ? 2 * slab + line : line];
      if constexpr (kForm.kind != Reduce::PICK) {
        add_line<WithCare, kForm.kind, kForm.along_n>(total, arguments[kForm.argument], line, span);
      } else if constexpr (WithCare) {
        pick_from_line<kForm.along_n>(total, &arguments[kForm.argument], line, span);
      }
    }
    if constexpr (Index + 1 < Config::kReductions) {
      accumulate<WithCare, Index + 1>(lines, arguments, tile, strip, slab);
    }
  }

  // The tests compare constant offsets, since an index for each element would take registers.
  template <bool WithCare, Reduce Kind, bool AlongN>
  static GPUMEM_DEVICE void add_line(Partial& total, const u32* values, u32 line, Span span) {
    using Op = Reducer<Kind>;
    constexpr u32 kLength = AlongN ? kOwnColumns : 2;
    const auto offset = [](u32 i) { return AlongN ? column_offset(i) : row_offset(i); };
    const u32 end = span.size - min(span.first, span.size);
    float elements[kLength];
#pragma unroll
    for (u32 i = 0; i < kLength; ++i) {
      const u32 bits = values[AlongN ? value_at(line, i) : value_at(i, line)];
      const bool counts = !WithCare || (offset(i) >= span.overlap && offset(i) < end);
      elements[i] = counts ? __uint_as_float(bits) : Op::kNeutral;
    }
    total = Op::combine(total, Op::of(elements, span.first, offset));
  }

  // `arguments` are the values and the indices.
  template <bool AlongN>
  static GPUMEM_DEVICE void pick_from_line(Partial& total, const u32 (*arguments)[kValues],
                                           u32 line, Span span) {
    const u32 index = arguments[1][AlongN ? value_at(line, 0) : value_at(0, line)];
    const u32 picked = index < span.size ? index - span.first : ~0U;
#pragma unroll
    for (u32 i = 0; i < (AlongN ? kOwnColumns : 2); ++i) {
      const u32 offset = AlongN ? column_offset(i) : row_offset(i);
      const u32 bits = arguments[0][AlongN ? value_at(line, i) : value_at(i, line)];
      if (offset >= span.overlap && offset == picked) total.value = __uint_as_float(bits);
    }
  }

  template <bool AlongN, u32 Index = 0>
  static GPUMEM_DEVICE void clear(Lines& lines) {
    constexpr ReductionForm kForm = Config::kReduced[Index];
    if constexpr (kForm.along_n == AlongN) {
#pragma unroll
      for (Partial& line : lines[Index]) line = Reducer<kForm.kind>::empty();
    }
    if constexpr (Index + 1 < Config::kReductions) clear<AlongN, Index + 1>(lines);
  }

  // A buffer has a row for each plane of each part. A tile makes one part of each of its rows, and
  // a warp makes one of each column.
  template <bool AlongN, u32 Index = 0>
  GPUMEM_DEVICE void write_partials(Lines& lines, const WorkTile& tile, u32 strip) const {
    constexpr ReductionForm kForm = Config::kReduced[Index];
    if constexpr (kForm.along_n == AlongN) {
      using Op = Reducer<kForm.kind>;
      const Place place = place_of(tile, strip * kSlabs);
      const u32 warpgroup = (tile.m + this->first_row_) / (kSlabs * kWgmmaM);
      const u32 part = AlongN ? tile.n / kColumns
                              : warpgroup * kWarpsPerWarpgroup + this->warp_ % kWarpsPerWarpgroup;
      const StridedMatrices& buffer = this->arrays_.results[Config::kResults + Index].strided;
      const auto write = [&](u32 line, Partial result) {
        const u32 at = AlongN ? place.row + line / 2 * kWgmmaM + row_offset(line % 2)
                              : place.column + column_offset(line);
        if (AlongN ? at >= rows_ : at >= columns_ || column_offset(line) < overlap_of(strip))
          return;
        u8* first = buffer.at(tile, part * Op::kPlanes, u64{at} * sizeof(float));
        store(reinterpret_cast<float*>(first), result.value);
        if constexpr (Op::kPlanes == 2) {
          store(reinterpret_cast<u32*>(first + buffer.row_stride), result.extra);
        }
      };
      if constexpr (AlongN) {
        Op::template across_lanes<2 * kSlabs, 1, 4>(lines[Index], write);
      } else {
        Op::template across_lanes<kOwnColumns, 4, kWarpSize>(lines[Index], write);
      }
    }
    if constexpr (Index + 1 < Config::kReductions) {
      write_partials<AlongN, Index + 1>(lines, tile, strip);
    }
  }

  template <u32 Index = 0>
  GPUMEM_DEVICE void read_row_operands(const WorkTile& tile) {
    if constexpr (Index < Config::kOperands) {
      if constexpr (!Config::kForms[Index].along_n) {
#pragma unroll
        for (u32 slab = 0; slab < kSlabs; ++slab) {
          u32 bits[kValues];
          this->template read_global<Index>(bits, tile, slab);
          row_operands_[Index][slab][0] = bits[value_at(0, 0)];
          row_operands_[Index][slab][1] = bits[value_at(1, 0)];
        }
      }
      read_row_operands<Index + 1>(tile);
    }
  }

  template <u32 Index>
  GPUMEM_DEVICE void read_operands(Bits& bits, const WorkTile& tile, u32 chunk, u32 slab) const {
    if constexpr (Index < Config::kOperands) {
      if constexpr (Config::kForms[Index].along_n) {
        // An operand that is constant along columns keeps its bits for the whole strip.
        if (Config::kForms[Index].along_m || slab == 0) {
          this->template read_global<Index>(bits[Index], tile, chunk);
        }
      } else {
#pragma unroll
        for (u32 i = 0; i < kValues; ++i) bits[Index][i] = row_operands_[Index][slab][i / 2 % 2];
      }
      read_operands<Index + 1>(bits, tile, chunk, slab);
    }
  }

  u32 row_operands_[Config::kOperands + 1][kSlabs][2];
};

}  // namespace gpumem::kernels
