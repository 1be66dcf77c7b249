// Computes `(value - zero point) * scale` for two weights at a time.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/vector.cuh"
#include "quantized/formats.cuh"

namespace gpumem::kernels {

// It holds the scale and the zero point of one group of one column. Neither is ever rounded, since
// that error would be the same for the whole group and so would add up.
template <class Half, Format Values, Format Scales, Format Zeros, bool HasOneScale>
class Dequantizer {
  using Pair = scalar::Packed<Half>;
  using Codes = Decoder<Values, Half>;
  // float16 has too little range for any scale but its own.
  static constexpr bool kInFloat32 = !holds<Half>(Zeros) || (!HasOneScale && !holds<Half>(Scales) &&
                                                             kFormatOf<Half> == Format::F16);
  // Such a zero point and the decoder's bias have an exact sum, so one subtraction takes off both.
  static constexpr bool kJoinsZero = is_small_integer(Values) && is_small_integer(Zeros);
  static constexpr bool kSubtractsZero = Zeros != Format::NONE && !kJoinsZero;
  static constexpr u32 kOne = 0x3F800000;  // In float32. Twice this, less a power, is its inverse.

 public:
  // A scale for a whole column can wait for the float32 sums, and is then the caller's to apply.
  static constexpr bool kDefersScale = Scales != Format::NONE && HasOneScale && !kInFloat32;
  // But bfloat16's unscaled sums could overflow. So its weights take the scale's power of two,
  // which rounds none of them, and only the rest waits.
  static constexpr bool kSplitsScale = kDefersScale && kFormatOf<Half> == Format::BF16;
  static constexpr bool kAppliesScale = Scales != Format::NONE && (!kDefersScale || kSplitsScale);

  // What the caller multiplies the sums by, from the scale's bits.
  static GPUMEM_DEVICE float deferred_scale(u32 bits) {
    const float whole = to_float<Scales>(bits);
    return kSplitsScale ? whole * __uint_as_float(2 * kOne - power_in(bits)) : whole;
  }

  // These two take an element's bits.
  GPUMEM_DEVICE void set_zero_point(u32 bits) {
    if constexpr (kJoinsZero) {
      zero_ = Pair::add(to_pair<Zeros, Half>(bits), Half::pack(Codes::kBias, Codes::kBias));
    } else if constexpr (kInFloat32) {
      zero_ = __float_as_uint(to_float<Zeros>(bits));
    } else {
      zero_ = to_pair<Zeros, Half>(bits);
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
