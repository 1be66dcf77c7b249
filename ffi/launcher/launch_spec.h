// One kernel launch, as a custom call describes it. The views point into the call's attributes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace gpumem::launcher {

// A dense row-major array in device memory.
struct Buffer {
  void* data;
  std::span<const int64_t> shape;
  size_t element_bytes;  // 0 if elements are packed into bytes, or of an unknown type.
};

// One copy moves a box.
struct TiledAccess {
  std::span<const int64_t> box;
};

// One copy moves `pixels` rows of `channels`, walking the spatial axes between two corners.
struct Im2colAccess {
  std::span<const int64_t> lower_corner;
  std::span<const int64_t> upper_corner;
  int64_t channels;
  int64_t pixels;
};

// A CUtensorMap over a whole buffer. Every list is in the order of `axes`.
struct TensorMapParameter {
  Buffer buffer;
  std::span<const int64_t> axes;  // The buffer's axes in TMA's order, the contiguous one first.
  std::variant<TiledAccess, Im2colAccess> access;
  std::span<const int64_t> steps;  // Empty if every element is taken.
  std::string_view element_type;   // Empty if only an element's size matters.
  bool round_to_tf32;
  bool nan_fill;
  int64_t swizzle_bytes;
  int64_t l2_promotion_bytes;
};

// Either the argument's bytes, or a map that is still to be encoded.
using Parameter = std::variant<std::string, TensorMapParameter>;

using Dim3 = std::array<unsigned, 3>;

struct KernelImage {
  std::string_view cubin;
  uint32_t crc32;
  std::string_view name;
  size_t parameter_count;
};

// What decides how many clusters of a kernel fit on a device.
struct Footprint {
  Dim3 block;
  Dim3 cluster;
  unsigned shared_bytes;

  auto operator<=>(const Footprint&) const = default;
};

// The part of a launch that a device has to be prepared for. It depends on no buffer.
struct KernelSetup {
  KernelImage image;
  Footprint footprint;
  // The kernel strides over its work, so the grid's x may be cut to what is resident at once.
  bool persistent;
};

struct LaunchSpec {
  KernelSetup setup;
  Dim3 grid;
  std::vector<Parameter> parameters;
};

}  // namespace gpumem::launcher
