// Computes `(value - zero point) * scale` for two weights at a time.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/vector.cuh"
#include "quantized/formats.cuh"

namespace gpumem::kernels {

// Where a scale is applied. Sums are fewer than weights, but unscaled they could overflow in
// bfloat16's range, so there the weights always take some power of two, which rounds none of them.
enum class ScalesGo : u8 {
  NOWHERE,
  ON_WEIGHTS,
  ON_GROUP_SUMS,  // The weights are 2^16 times too small, so that 128 products cannot overflow.
  ON_TOTAL,       // For a column's only scale. The weights take its power of two.
};

template <class Half, Format Values, Format Scales, Format Zeros>
GPUMEM_CONSTEXPR ScalesGo where_scales_go(bool has_one_scale, bool can_read_group_sums) {
  if (Scales == Format::NONE) return ScalesGo::NOWHERE;
  if (!holds<Half>(Zeros)) return ScalesGo::ON_WEIGHTS;
  const bool shifts_freely = Values != Format::E4M3 && (Zeros == Format::NONE || is_integer(Zeros));
  if (can_read_group_sums && (shifts_freely || kFormatOf<Half> == Format::F16)) {
    return ScalesGo::ON_GROUP_SUMS;
  }
  return has_one_scale ? ScalesGo::ON_TOTAL : ScalesGo::ON_WEIGHTS;
}

// It holds the scale and the zero point of one group of one column. Neither is ever rounded, since
// that error would be the same for the whole group and so would add up.
template <class Half, Format Values, Format Scales, Format Zeros, ScalesGo Where>
class Dequantizer {
  using Pair = scalar::Packed<Half>;
  static constexpr bool kIsBF16 = kFormatOf<Half> == Format::BF16;
  static constexpr u32 kShift = kIsBF16 && Where == ScalesGo::ON_GROUP_SUMS ? 16 : 0;
  static constexpr bool kSplitsScale = kIsBF16 && Where == ScalesGo::ON_TOTAL;
  using Codes = Decoder<Values, Half, kShift>;
  // float16 has too little range for any scale but its own.
  static constexpr bool kInFloat32 =
      !holds<Half>(Zeros) || (Where == ScalesGo::ON_WEIGHTS && !holds<Half>(Scales) && !kIsBF16);
  // Such a zero point and the decoder's bias have an exact sum, so one subtraction takes off both.
  static constexpr bool kJoinsZero = is_small_integer(Values) && is_small_integer(Zeros);
  static constexpr bool kSubtractsZero = Zeros != Format::NONE && !kJoinsZero;
  static constexpr u32 kOne = 0x3F800000;  // In float32. Twice this, less a power, is its inverse.

 public:
  static constexpr bool kAppliesScale = Where == ScalesGo::ON_WEIGHTS || kSplitsScale;
  static constexpr bool kScalesTotal = Where == ScalesGo::ON_TOTAL || kShift > 0;

  // What the caller multiplies the total by, from the scale's bits.
  static GPUMEM_DEVICE float total_scale(u32 bits) {
    if constexpr (kShift > 0) return 1U << kShift;
    const float whole = to_float<Scales>(bits);
    return kSplitsScale ? whole * __uint_as_float(2 * kOne - power_in(bits)) : whole;
  }

  // These two take an element's bits.
  GPUMEM_DEVICE void set_zero_point(u32 bits) {
    if constexpr (kJoinsZero) {
      zero_ = Pair::add(to_pair<Zeros, Half, kShift>(bits), Half::pack(Codes::kBias, Codes::kBias));
    } else if constexpr (kInFloat32) {
      zero_ = __float_as_uint(to_float<Zeros>(bits));
    } else {
      zero_ = to_pair<Zeros, Half, kShift>(bits);
    }
  }

  GPUMEM_DEVICE void set_scale(u32 bits) {
    if constexpr (kSplitsScale) {
      scale_ = twice(power_in(bits) >> 16);
    } else if constexpr (kInFloat32) {
      scale_ = __float_as_uint(to_float<Scales>(bits));
    } else if constexpr (holds<Half>(Scales)) {
      scale_ = to_pair<Scales, Half>(bits);
    } else {
      // Two bfloat16 keep 16 of its bits, for one instruction more. float32 would take four more.
      const float whole = to_float<Scales>(bits);
      const u32 leading_bits = __float_as_uint(whole) >> 16;
      const float leading = Half::from_bits(leading_bits);
      const float rest = whole == leading ? 0 : whole - leading;
      scale_ = twice(leading_bits);
      rest_of_scale_ = Half::pack(rest, rest);
    }
  }

  // `codes` is as for `Decoder`.
  GPUMEM_DEVICE u32 operator()(u32 codes) const {
    u32 pair = kJoinsZero ? Pair::sub(Codes::biased(codes), zero_) : Codes::exact(codes);
    if constexpr (kInFloat32) {
      const Vector<float, 2> values = floats_in<Half>(pair);
      return Half::pack(in_float32(values[0]), in_float32(values[1]));
    }
    if constexpr (kSubtractsZero) pair = Pair::sub(pair, zero_);
    if constexpr (!kAppliesScale) return pair;
    if constexpr (kSplitsScale || holds<Half>(Scales)) return Pair::mul(pair, scale_);
    return Half::fma(pair, scale_, Pair::mul(pair, rest_of_scale_));
  }

 private:
  // The float32 bits of a scale's power of two, within 2^-100 and 1, so that weights stay normal.
  static GPUMEM_DEVICE u32 power_in(u32 bits) {
    const u32 exponent = __float_as_uint(to_float<Scales>(bits)) & 0x7F800000U;
    return min(max(exponent, kOne - (100U << 23)), kOne);
  }

  GPUMEM_DEVICE float in_float32(float value) const {
    if constexpr (kSubtractsZero) value -= __uint_as_float(zero_);
    return kAppliesScale ? value * __uint_as_float(scale_) : value;
  }

  // The bits of a float32 if `kInFloat32`, and otherwise of a pair.
  u32 zero_ = 0;
  u32 scale_ = 0;
  u32 rest_of_scale_ = 0;
};

}  // namespace gpumem::kernels
