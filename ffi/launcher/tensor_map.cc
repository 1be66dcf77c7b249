#include "tensor_map.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "launch_error.h"

namespace gpumem::launcher {
namespace {

constexpr size_t kMaxRank = 5;
constexpr uint64_t kAlignment = 16;
constexpr int64_t kMaxBoxSide = 256;
constexpr int64_t kMaxExtent = uint64_t{1} << 32;
constexpr uint64_t kStrideLimit = uint64_t{1} << 40;

// A copy only moves bits, so the size of an element is all that matters, except to TF32 rounding.
CUtensorMapDataType data_type(const TensorMapParameter& map) {
  const size_t bytes = map.buffer.element_bytes;
  if (map.round_to_tf32) {
    if (bytes != 4) fail("only 4-byte elements round to TF32, not ", bytes, "-byte ones");
    return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  }
  switch (bytes) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case 8: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    default: fail("a tensor map's elements have 1, 2, 4 or 8 bytes, not ", bytes);
  }
}

CUtensorMapSwizzle swizzle(int64_t bytes) {
  switch (bytes) {
    case 0: return CU_TENSOR_MAP_SWIZZLE_NONE;
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: fail("a tensor map's swizzle is 0, 32, 64 or 128 bytes, not ", bytes);
  }
}

CUtensorMapL2promotion l2_promotion(int64_t bytes) {
  switch (bytes) {
    case 0: return CU_TENSOR_MAP_L2_PROMOTION_NONE;
    case 64: return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
    case 128: return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    case 256: return CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    default: fail("a tensor map's L2 promotion is 0, 64, 128 or 256 bytes, not ", bytes);
  }
}

void check_axes(const TensorMapParameter& map) {
  constexpr std::array<int64_t, kMaxRank> kAllAxes{0, 1, 2, 3, 4};
  const size_t rank = map.buffer.shape.size();
  if (rank < 1 || rank > kMaxRank) fail("a tensor map has rank 1 to 5, not ", rank);
  if (!std::ranges::is_permutation(map.axes, std::span(kAllAxes).first(rank))) {
    fail("a tensor map lists each of its buffer's ", rank, " axes once");
  }
  if (map.axes[0] != std::ssize(map.axes) - 1) {
    fail("a tensor map starts with its buffer's contiguous axis, not axis ", map.axes[0]);
  }
}

void check_box(const TensorMapParameter& map) {
  if (map.box.size() != map.axes.size()) {
    fail("a tensor map of rank ", map.axes.size(), " has a box of rank ", map.box.size());
  }
  for (const int64_t side : map.box) {
    if (side < 1 || side > kMaxBoxSide) fail("a box has sides of 1 to 256, not ", side);
  }
  const auto row_bytes = map.box[0] * static_cast<int64_t>(map.buffer.element_bytes);
  if (row_bytes % kAlignment != 0) fail("a box's rows are a multiple of 16 bytes, not ", row_bytes);
  if (map.swizzle_bytes != 0 && row_bytes > map.swizzle_bytes) {
    fail("a box's rows of ", row_bytes, " bytes exceed its swizzle of ", map.swizzle_bytes);
  }
}

// Drivers through CUDA 13.1 set a bit that is unsafe for tensors under 128 KiB. CUTLASS clears it
// under the same conditions.
void correct_small_tensor(const Driver& driver, uint64_t tensor_bytes, CUtensorMap& encoded) {
  constexpr uint64_t kSmallTensorBytes = uint64_t{128} << 10;
  constexpr int kLastAffectedDriver = 13010;
  if (tensor_bytes >= kSmallTensorBytes) return;
  int version = 0;
  GPUMEM_DRIVER_CALL(driver, cuDriverGetVersion, &version);
  if (version <= kLastAffectedDriver) encoded.opaque[1] &= ~(uint64_t{1} << 21);
}

}  // namespace

CUtensorMap encode_tensor_map(const Driver& driver, const TensorMapParameter& parameter) {
  check_axes(parameter);
  check_box(parameter);
  const Buffer& buffer = parameter.buffer;
  if (reinterpret_cast<uintptr_t>(buffer.data) % kAlignment != 0) {
    fail("a tensor map's buffer is aligned to 16 bytes, but this one is at ", buffer.data);
  }

  const size_t rank = buffer.shape.size();
  std::array<uint64_t, kMaxRank> buffer_strides{};
  uint64_t tensor_bytes = buffer.element_bytes;
  for (size_t axis = rank; axis-- > 0;) {
    buffer_strides[axis] = tensor_bytes;
    tensor_bytes *= buffer.shape[axis];
  }

  std::array<cuuint64_t, kMaxRank> extents{};
  std::array<cuuint64_t, kMaxRank> strides{};
  std::array<cuuint32_t, kMaxRank> box{};
  for (size_t i = 0; i < rank; ++i) {
    const int64_t extent = buffer.shape[parameter.axes[i]];
    if (extent < 1 || extent > kMaxExtent)
      fail("a tensor map has sides of 1 to 2^32, not ", extent);
    extents[i] = extent;
    strides[i] = buffer_strides[parameter.axes[i]];
    box[i] = parameter.box[i];
    if (i > 0 && (strides[i] % kAlignment != 0 || strides[i] >= kStrideLimit)) {
      fail("a tensor map's strides are multiples of 16 bytes below 2^40, not ", strides[i]);
    }
  }

  constexpr std::array<cuuint32_t, kMaxRank> kEveryElement{1, 1, 1, 1, 1};
  CUtensorMap encoded;
  // The driver takes no stride for the contiguous axis.
  GPUMEM_DRIVER_CALL(driver, cuTensorMapEncodeTiled, &encoded, data_type(parameter), rank,
                     buffer.data, extents.data(), &strides[1], box.data(), kEveryElement.data(),
                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle(parameter.swizzle_bytes),
                     l2_promotion(parameter.l2_promotion_bytes), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  correct_small_tensor(driver, tensor_bytes, encoded);
  return encoded;
}

}  // namespace gpumem::launcher
