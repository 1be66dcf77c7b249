// The formats of quantised weights, their scales and their zero points, and how each becomes the
// 16-bit float that the tensor cores multiply. `Half` is scalar::BF16 or scalar::F16.
#pragma once

#include "gemm/scalar_math.cuh"
#include "gpumem/common.cuh"
#include "gpumem/half.cuh"
#include "gpumem/vector.cuh"

namespace gpumem::kernels {

enum class Format : u8 { NONE, S4, U4, E2M1, S8, U8, E4M3, E8M0, BF16, F16, F32 };

GPUMEM_CONSTEXPR u32 bits_in(Format format) {
  constexpr u32 kBits[] = {0, 4, 4, 4, 8, 8, 8, 8, 16, 16, 32};
  return kBits[static_cast<u32>(format)];
}

GPUMEM_CONSTEXPR bool is_small_integer(Format format) {
  return format == Format::S4 || format == Format::U4;
}

GPUMEM_CONSTEXPR bool is_integer(Format format) {
  return is_small_integer(format) || format == Format::S8 || format == Format::U8;
}

template <class Half>
inline constexpr Format kFormatOf = Half::kExponentBits == 8 ? Format::BF16 : Format::F16;

// Whether `Half` holds every value of the format.
template <class Half>
GPUMEM_CONSTEXPR bool holds(Format format) {
  const Format own = kFormatOf<Half>;
  return format <= Format::E4M3 || format == own || (format == Format::E8M0 && own == Format::BF16);
}

// The same 16 bits in both halves of a word.
GPUMEM_CONSTEXPR u32 twice(u32 bits) { return bits * 0x10001; }

template <class Half>
GPUMEM_DEVICE Vector<float, 2> floats_in(u32 pair) {
  return detail::If<kFormatOf<Half> == Format::BF16, BFloat16, Float16>::unpack(pair);
}

// `(word & Mask) ^ Flips`. Given the two constants, the compiler would take two instructions.
template <u32 Mask, u32 Flips>
GPUMEM_DEVICE u32 mask_and_flip(u32 word) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "n"(Mask), "n"(Flips));
  return word;
}

// Decodes two values of 4 or 8 bits, exactly. `codes` has one in the low bits of each of its
// halves, and anything above them.
//
// Conversion instructions are too slow for the rate at which memory delivers weights. So an integer
// goes into the mantissa of the float whose last bit counts 1, and comes out too large by `kBias`.
// Lowering that float's exponent divides every value by 2^Shift, at no cost.
template <Format Values, class Half, u32 Shift = 0>
class Decoder {
  using Pair = scalar::Packed<Half>;
  static constexpr u32 kMantissaBits = Half::kMantissaBits;
  static constexpr u32 kExponentOfOne = (1U << (Half::kExponentBits - 1)) - 1;
  static constexpr u32 kIntegerBase = (kExponentOfOne + kMantissaBits - Shift) << kMantissaBits;
  static constexpr u32 kBits = bits_in(Values);
  static constexpr bool kFitsMantissa = is_integer(Values) && kBits <= kMantissaBits;
  // Flipping this bit makes a signed code unsigned, by adding as much to it.
  static constexpr u32 kSign = Values == Format::S4 || Values == Format::S8 ? 1U << (kBits - 1) : 0;
  // Eight bits that do not fit are decoded as if they were signed.
  static constexpr float kLeftOver = Values == Format::U8 ? -128 : 0;
  static_assert(Shift == 0 || (kFormatOf<Half> == Format::BF16 && Values != Format::E4M3));
  static_assert(Shift % 2 == 0, "an eighth bit must land on a clear bit of the exponent");

 public:
  static constexpr float kBias =
      (kFitsMantissa ? (1U << kMantissaBits) + kSign : kLeftOver) / (1U << Shift);

  static GPUMEM_DEVICE u32 biased(u32 codes) {
    if constexpr (kFitsMantissa) {
      return mask_and_flip<twice((1U << kBits) - 1), twice(kIntegerBase | kSign)>(codes);
    } else if constexpr (is_integer(Values)) {
      // bfloat16 has room for seven bits. The eighth doubles the 128 that is taken off them.
      return Pair::sub(mask_and_flip<twice(0x7F), twice(kIntegerBase)>(codes),
                       mask_and_flip<twice(0x80), twice(kIntegerBase | (0x80 - kSign))>(codes));
    } else if constexpr (Values == Format::E2M1) {
      // With its fields in the lowest exponents, the subnormal 0.5 is a subnormal of `Half` too.
      const u32 magnitudes = codes << (kMantissaBits - 1) & twice(7U << (kMantissaBits - 1));
      const u32 tiny = magnitudes | (codes << 12 & twice(0x8000));
      return Pair::mul(tiny, twice((2 * kExponentOfOne - 1 - Shift) << kMantissaBits));
    } else {
      return from_e4m3(static_cast<u16>(__byte_perm(codes, 0, 0x20)));
    }
  }

  static GPUMEM_DEVICE u32 exact(u32 codes) {
    return kBias == 0 ? biased(codes) : Pair::sub(biased(codes), Half::pack(kBias, kBias));
  }

 private:
  // Moving its fields would make a number of NaN. The hardware converts only to float16.
  static GPUMEM_DEVICE u32 from_e4m3(u16 bytes) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    if constexpr (kFormatOf<Half> == Format::F16) return pair;
    const Vector<float, 2> floats = Float16::unpack(pair);
    return Half::pack(floats[0], floats[1]);
  }
};

// One element of any format, from its bits.
template <Format Own>
GPUMEM_DEVICE float to_float(u32 bits) {
  if constexpr (Own == Format::F32) {
    return __uint_as_float(bits);
  } else if constexpr (Own == Format::F16) {
    return scalar::F16::from_bits(bits);
  } else if constexpr (Own == Format::BF16) {
    return scalar::BF16::from_bits(bits);
  } else if constexpr (Own == Format::E8M0) {
    // Byte 0 is the subnormal 2^-127. Byte 255 is NaN, which an infinity gives if multiplied by 0.
    const float power = __uint_as_float(max(bits << 23, 1U << 22));
    return fmaf(power, 0.0F, power);
  } else {
    return scalar::BF16::from_bits(Decoder<Own, scalar::BF16>::exact(bits));
  }
}

// The same, in both halves of a word. Only what `Decoder` takes can have a `Shift`.
template <Format Own, class Half, u32 Shift = 0>
GPUMEM_DEVICE u32 to_pair(u32 bits) {
  static_assert(holds<Half>(Own));
  if constexpr (Own == kFormatOf<Half>) {
    return twice(bits);
  } else if constexpr (Own == Format::E8M0) {
    return Half::pack(to_float<Own>(bits), to_float<Own>(bits));
  } else {
    return Decoder<Own, Half, Shift>::exact(twice(bits));
  }
}

}  // namespace gpumem::kernels
