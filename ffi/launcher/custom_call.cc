#include "custom_call.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "launch_error.h"

namespace gpumem::launcher {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();
// A kernel's parameters take at most this many bytes, and each takes at least one.
constexpr int64_t kMaxParameters = 32764;

// Checked access to the attributes whose names start with one prefix. An exported module can come
// from anywhere, so nothing is taken on trust.
class Attributes {
 public:
  explicit Attributes(const ffi::Dictionary& all, std::string prefix = "")
      : all_(all), prefix_(std::move(prefix)) {}

  bool has(const char* name) const { return all_.contains(prefix_ + name); }

  std::string_view text(const char* name) const { return get<std::string_view>(name); }

  int64_t integer(const char* name, int64_t low = 0, int64_t high = kMaxInt32) const {
    return in_range(name, get<int64_t>(name), low, high);
  }

  bool flag(const char* name) const { return integer(name, 0, 1) == 1; }

  std::span<const int64_t> integers(const char* name) const {
    const auto values = get<ffi::Span<const int64_t>>(name);
    return {values.begin(), values.size()};
  }

  // The size of a block or a cluster. It is bounded so that its volume cannot overflow.
  Dim3 small_dim3(const char* name) const {
    const Dim3 sizes = dim3(name);
    if (int64_t{sizes[0]} * sizes[1] > kMaxInt32 / sizes[2]) {
      fail("attribute ", prefix_, name, " has 2^31 or more in all");
    }
    return sizes;
  }

  Dim3 dim3(const char* name) const {
    const auto values = integers(name);
    if (values.size() != 3)
      fail("attribute ", prefix_, name, " needs 3 sizes, not ", values.size());
    const auto size = [&](int64_t value) {
      return static_cast<unsigned>(in_range(name, value, 1, kMaxInt32));
    };
    return {size(values[0]), size(values[1]), size(values[2])};
  }

  // The element of `items` that an integer attribute selects.
  template <class Items>
  auto select(const char* name, const Items& items) const {
    return items[integer(name, 0, std::ssize(items) - 1)];
  }

 private:
  template <class T>
  T get(const char* name) const {
    auto value = all_.get<T>(prefix_ + name);
    if (!value.has_value()) fail("attribute ", prefix_, name, " is missing or has the wrong type");
    return *value;
  }

  int64_t in_range(const char* name, int64_t value, int64_t low, int64_t high) const {
    if (value < low || value > high) {
      fail("attribute ", prefix_, name, " is ", value, ", outside ", low, " to ", high);
    }
    return value;
  }

  const ffi::Dictionary& all_;
  std::string prefix_;
};

// XLA's ByteWidth counts a byte for a packed element, and is undefined for a type newer than it.
size_t element_bytes(ffi::DataType type) {
  using enum ffi::DataType;
  constexpr std::array kPacked{S1, S2, S4, U1, U2, U4, F4E2M1FN};
  constexpr ffi::DataType kNewest = F8E8M0FNU;
  return type > kNewest || std::ranges::count(kPacked, type) > 0 ? 0 : ffi::ByteWidth(type);
}

Buffer to_buffer(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {.data = buffer.untyped_data(),
          .shape = {shape.begin(), shape.size()},
          .element_bytes = element_bytes(buffer.element_type())};
}

// Operands, then results. Workspace is a result that the caller drops.
std::vector<Buffer> collect_buffers(const ffi::RemainingArgs& operands,
                                    const ffi::RemainingRets& results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    auto operand = operands.get<ffi::AnyBuffer>(i);
    if (!operand.has_value()) fail("operand ", i, " is not an array");
    buffers.push_back(to_buffer(*operand));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result.has_value()) fail("result ", i, " is not an array");
    buffers.push_back(to_buffer(**result));
  }
  return buffers;
}

TensorMapParameter decode_tensor_map(const Attributes& attributes,
                                     const std::vector<Buffer>& buffers,
                                     const decltype(TensorMapParameter::access)& access) {
  return {
      .buffer = attributes.select("buffer", buffers),
      .axes = attributes.integers("axes"),
      .access = access,
      .steps = attributes.has("steps") ? attributes.integers("steps") : std::span<const int64_t>(),
      .element_type = attributes.has("element_type") ? attributes.text("element_type") : "",
      .round_to_tf32 = attributes.flag("round_to_tf32"),
      .nan_fill = attributes.has("nan_fill") && attributes.flag("nan_fill"),
      .swizzle_bytes = attributes.integer("swizzle_bytes"),
      .l2_promotion_bytes = attributes.integer("l2_promotion_bytes")};
}

std::string bytes_of(const auto& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

Parameter decode_parameter(const Attributes& attributes, const std::vector<Buffer>& buffers) {
  const std::string_view kind = attributes.text("kind");
  if (kind == "bytes") return std::string(attributes.text("value"));
  if (kind == "pointer") return bytes_of(attributes.select("buffer", buffers).data);
  if (kind == "dimension") {  // With it, a call exported with symbolic shapes needs no patching.
    const int64_t size = attributes.select("axis", attributes.select("buffer", buffers).shape);
    if (size > kMaxInt32) fail("a dimension of ", size, " is not below 2^31");
    return bytes_of(static_cast<int32_t>(size));
  }
  if (kind == "tensor_map") {
    return decode_tensor_map(attributes, buffers, TiledAccess{attributes.integers("box")});
  }
  if (kind == "im2col_map") {
    return decode_tensor_map(attributes, buffers,
                             Im2colAccess{.lower_corner = attributes.integers("lower_corner"),
                                          .upper_corner = attributes.integers("upper_corner"),
                                          .channels = attributes.integer("channels"),
                                          .pixels = attributes.integer("pixels")});
  }
  fail("unknown parameter kind '", printable(kind),
       "'; a newer jax_gpumem may have written this call");
}

}  // namespace

KernelSetup decode_setup(const ffi::Dictionary& all) {
  const Attributes attributes(all);
  const auto count = static_cast<size_t>(attributes.integer("parameter_count", 0, kMaxParameters));
  return {
      .image = {.cubin = attributes.text("cubin"),
                .crc32 = static_cast<uint32_t>(attributes.integer("cubin_crc32", 0, UINT32_MAX)),
                .name = attributes.text("kernel"),
                .parameter_count = count},
      .footprint = {.block = attributes.small_dim3("block"),
                    .cluster = attributes.small_dim3("cluster"),
                    .shared_bytes = static_cast<unsigned>(attributes.integer("shared_bytes"))},
      .persistent = attributes.flag("persistent")};
}

LaunchSpec decode_launch(const ffi::Dictionary& all, const ffi::RemainingArgs& operands,
                         const ffi::RemainingRets& results) {
  const std::vector<Buffer> buffers = collect_buffers(operands, results);
  LaunchSpec spec{
      .setup = decode_setup(all), .grid = Attributes(all).dim3("grid"), .parameters = {}};
  const size_t count = spec.setup.image.parameter_count;
  spec.parameters.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string number = std::to_string(i);
    spec.parameters.push_back(decode_parameter(Attributes(all, "p" + number + "_"), buffers));
  }
  return spec;
}

}  // namespace gpumem::launcher
