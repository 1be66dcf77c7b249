// Writes the types of a kernel's parameters into its cubin, so that arguments can be checked and
// converted before a launch. jax_gpumem/_ops/user_kernel/signature.py reads them.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's own types.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
// NOLINTEND(bugprone-reserved-identifier)

namespace gpumem {
struct BFloat16;
struct Float16;
}  // namespace gpumem

namespace gpumem_signature {

enum class Passing : char { VALUE = 'v', POINTER = 'p', CONST_POINTER = 'c' };

struct Parameter {
  Passing passing;
  char kind;       // Of the value, or of what is pointed at.
  unsigned bytes;  // Likewise; 0 if the type is incomplete.
};

template <class T, class U>
inline constexpr bool kSame = false;
template <class T>
inline constexpr bool kSame<T, T> = true;
template <class T, class... Us>
inline constexpr bool kOneOf = (kSame<T, Us> || ...);

template <class T>
struct Element {
  static constexpr Parameter describe(Passing passing) {
    if constexpr (__is_enum(T)) {
      return Element<__underlying_type(T)>::describe(passing);
    } else if constexpr (kOneOf<T, __half, gpumem::Float16>) {
      return {.passing = passing, .kind = 'f', .bytes = 2};
    } else if constexpr (kOneOf<T, __nv_bfloat16, gpumem::BFloat16>) {
      return {.passing = passing, .kind = 'B', .bytes = 2};
    } else if constexpr (kOneOf<T, __half2, __nv_bfloat162>) {
      if (passing == Passing::VALUE) return {.passing = passing, .kind = 's', .bytes = 4};
      return {.passing = passing, .kind = kSame<T, __half2> ? 'f' : 'B', .bytes = 2};
    } else if constexpr (!requires { sizeof(T); }) {
      return {.passing = passing, .kind = 's', .bytes = 0};
    } else {
      return {.passing = passing, .kind = kind(), .bytes = sizeof(T)};
    }
  }

  static constexpr char kind() {
    if (kSame<T, bool>) return 'b';
    if (kOneOf<T, float, double>) return 'f';
    if (kOneOf<T, char, signed char, short, int, long, long long>) return 'i';
    if (kOneOf<T, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>) {
      return 'u';
    }
    return sizeof(T) == 128 && alignof(T) >= 64 ? 'm' : 's';
  }
};

template <class T>
struct Element<volatile T> : Element<T> {};
template <class T, decltype(sizeof(0)) N>
struct Element<T[N]> : Element<T> {};
template <class T, decltype(sizeof(0)) N>
struct Element<volatile T[N]> : Element<T> {};

template <class T>
inline constexpr Parameter kParameter = Element<T>::describe(Passing::VALUE);
template <class T>
inline constexpr Parameter kParameter<T*> = Element<T>::describe(Passing::POINTER);
template <class T>
inline constexpr Parameter kParameter<const T*> = Element<T>::describe(Passing::CONST_POINTER);

template <unsigned Count>
struct Signature {
  char marker[20];
  int shared_bytes;
  unsigned count;
  Parameter parameters[Count + 1];  // An array cannot be empty.
};

template <class... Types>
constexpr Signature<sizeof...(Types)> describe(void (* /*kernel*/)(Types...), int shared_bytes) {
  return {"gpumem\1signature\2v1", shared_bytes, sizeof...(Types), {kParameter<Types>...}};
}

}  // namespace gpumem_signature
