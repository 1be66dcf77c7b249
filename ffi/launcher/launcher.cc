#include "launcher.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "driver.h"
#include "launch_error.h"
#include "tensor_map.h"

namespace gpumem::launcher {
namespace {

struct Limits {
  int threads;
  int static_shared_bytes;
  int shared_bytes;  // Static and dynamic together.
};

constexpr uint64_t kMaxPortableCluster = 8;

// zlib's CRC-32, a bit at a time: it runs once per kernel, and saves linking zlib.
uint32_t crc32(std::string_view bytes) {
  constexpr uint32_t kPolynomial = 0xEDB88320;
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * kPolynomial);
  }
  return ~crc;
}

uint64_t volume(const Dim3& size) { return uint64_t{size[0]} * size[1] * size[2]; }

CUlaunchAttribute cluster_attribute(const Dim3& cluster) {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {.x = cluster[0], .y = cluster[1], .z = cluster[2]};
  return attribute;
}

CUlaunchConfig launch_config(const Dim3& grid, const Footprint& footprint, CUstream stream,
                             CUlaunchAttribute* cluster) {
  return {.gridDimX = grid[0],
          .gridDimY = grid[1],
          .gridDimZ = grid[2],
          .blockDimX = footprint.block[0],
          .blockDimY = footprint.block[1],
          .blockDimZ = footprint.block[2],
          .sharedMemBytes = footprint.shared_bytes,
          .hStream = stream,
          .attrs = cluster,
          .numAttrs = cluster == nullptr ? 0U : 1U};
}

CUdevice current_device() {
  CUdevice device = 0;
  GPUMEM_DRIVER_CALL(cuCtxGetDevice, &device);
  return device;
}

// The driver would refuse these too, but as an "invalid argument".
void check_limits(const Footprint& footprint, const Limits& limits) {
  if (std::cmp_greater(volume(footprint.block), limits.threads)) {
    fail("its block has ", volume(footprint.block),
         " threads, but its registers and __launch_bounds__ allow ", limits.threads);
  }
  if (int64_t{footprint.shared_bytes} + limits.static_shared_bytes > limits.shared_bytes) {
    fail("it needs ", footprint.shared_bytes, " bytes of dynamic shared memory and ",
         limits.static_shared_bytes, " of static, but a block on this device can have ",
         limits.shared_bytes);
  }
}

// One loaded kernel, usable from any thread on any device: the driver's libraries belong to no
// context. Methods act on the calling thread's current context.
class Kernel {
 public:
  // Throws InvalidLaunch if the cubin does not match its checksum, or has too few parameters.
  explicit Kernel(const KernelImage& image)
      : name_(image.name), cubin_(image.cubin), library_(nullptr, driver().cuLibraryUnload) {
    // The driver is given no length, and follows whatever offsets a damaged cubin holds.
    if (crc32(cubin_) != image.crc32) fail("its cubin is damaged: the checksum does not match");
    if (name_.find('\0') != std::string::npos) fail("its name holds a zero byte");

    CUlibrary library = nullptr;
    GPUMEM_DRIVER_CALL(cuLibraryLoadData, &library, cubin_.data(), nullptr, nullptr, 0, nullptr,
                       nullptr, 0);
    library_.reset(library);
    GPUMEM_DRIVER_CALL(cuLibraryGetKernel, &kernel_, library, name_.c_str());

    // Only asking past the last parameter would show that there are no more, and compute-sanitizer
    // would report that refusal as an error.
    for (size_t i = 0; i < image.parameter_count; ++i) {
      size_t offset = 0;
      size_t size = 0;
      const CUresult result = driver().cuKernelGetParamInfo(kernel_, i, &offset, &size);
      if (result == CUDA_ERROR_INVALID_VALUE) {
        fail("it takes ", i, " parameters, but was given ", image.parameter_count);
      }
      check(result, "cuKernelGetParamInfo");
      parameter_sizes_.push_back(size);
    }
  }

  bool is(const KernelImage& image) const {
    return image.parameter_count == parameter_sizes_.size() && image.name == name_ &&
           image.cubin == cubin_;
  }

  // Makes every driver call that `launch` needs beforehand, unless that has been done.
  void prepare(const KernelSetup& setup) {
    const Footprint& footprint = setup.footprint;
    const CUdevice device = current_device();
    const SetupKey key{device, footprint, setup.persistent};
    if (max_grid_x(key)) return;

    DeviceState& state = state_of(device);
    const std::scoped_lock device_lock(state.mutex);
    if (!state.limits) state.limits = load_on(device);
    check_limits(footprint, *state.limits);
    allow(footprint, device, state);
    const unsigned max_x = setup.persistent ? resident_clusters(footprint) * footprint.cluster[0]
                                            : std::numeric_limits<unsigned>::max();
    const std::scoped_lock maps_lock(maps_mutex_);
    max_grid_x_.emplace(key, max_x);
  }

  // Only enqueues, so it can be captured in a CUDA graph.
  void launch(const LaunchSpec& spec, CUstream stream) {
    // The driver reads as many arguments, and as many bytes of each, as the kernel declares. If
    // that is more than we have, it meets the null at the end and refuses the launch.
    std::vector<CUtensorMap> maps(parameter_sizes_.size());
    std::vector<void*> arguments(parameter_sizes_.size() + 1, nullptr);
    for (size_t i = 0; i < parameter_sizes_.size(); ++i) {
      size_t size = sizeof(CUtensorMap);
      if (const auto* bytes = std::get_if<std::string>(&spec.parameters[i])) {
        size = bytes->size();
        arguments[i] = const_cast<char*>(bytes->data());
      } else {
        maps[i] = encode_tensor_map(std::get<TensorMapParameter>(spec.parameters[i]));
        arguments[i] = &maps[i];
      }
      if (size != parameter_sizes_[i]) {
        fail("its parameter ", i, " takes ", parameter_sizes_[i], " bytes, but was given ", size);
      }
    }

    const Footprint& footprint = spec.setup.footprint;
    Dim3 grid = spec.grid;
    for (size_t axis = 0; axis < grid.size(); ++axis) {
      if (grid[axis] % footprint.cluster[axis] != 0) {
        fail("a grid of ", grid[axis], " is not a multiple of its cluster of ",
             footprint.cluster[axis]);
      }
    }

    const auto max_x = max_grid_x({current_device(), footprint, spec.setup.persistent});
    if (!max_x) throw NotPrepared();
    grid[0] = std::min(grid[0], *max_x);

    // Cards before Hopper refuse the attribute, even for a cluster of one.
    CUlaunchAttribute cluster = cluster_attribute(footprint.cluster);
    const CUlaunchConfig config =
        launch_config(grid, footprint, stream, volume(footprint.cluster) > 1 ? &cluster : nullptr);
    GPUMEM_DRIVER_CALL(cuLaunchKernelEx, &config, function(), arguments.data(), nullptr);
  }

 private:
  // What has been set up on, or learnt from, one device. Setting up can wait for that device's
  // queue, which can be waiting for another device's launch, so each has a lock of its own.
  struct DeviceState {
    std::mutex mutex;
    std::optional<Limits> limits;  // Known once the kernel is loaded on the device.
    unsigned shared_bytes_allowed = 0;
    bool large_clusters_allowed = false;
  };

  // A device, a footprint, and whether the launch is persistent.
  using SetupKey = std::tuple<CUdevice, Footprint, bool>;

  DeviceState& state_of(CUdevice device) {
    const std::scoped_lock lock(maps_mutex_);
    return devices_[device];
  }

  std::optional<unsigned> max_grid_x(const SetupKey& key) {
    const std::scoped_lock lock(maps_mutex_);
    const auto entry = max_grid_x_.find(key);
    return entry == max_grid_x_.end() ? std::nullopt : std::optional(entry->second);
  }

  Limits load_on(CUdevice device) const {
    // The driver loads a library's code into each context lazily, and would leave it to the launch.
    CUfunction in_context = nullptr;
    GPUMEM_DRIVER_CALL(cuKernelGetFunction, &in_context, kernel_);
    GPUMEM_DRIVER_CALL(cuFuncLoad, in_context);

    Limits limits{};
    GPUMEM_DRIVER_CALL(cuKernelGetAttribute, &limits.threads,
                       CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel_, device);
    GPUMEM_DRIVER_CALL(cuKernelGetAttribute, &limits.static_shared_bytes,
                       CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel_, device);
    GPUMEM_DRIVER_CALL(cuDeviceGetAttribute, &limits.shared_bytes,
                       CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    return limits;
  }

  // The limits only rise, because another thread may be about to launch under the old ones.
  void allow(const Footprint& footprint, CUdevice device, DeviceState& state) {
    if (footprint.shared_bytes > state.shared_bytes_allowed) {
      GPUMEM_DRIVER_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                         static_cast<int>(footprint.shared_bytes), kernel_, device);
      state.shared_bytes_allowed = footprint.shared_bytes;
    }
    if (volume(footprint.cluster) > kMaxPortableCluster && !state.large_clusters_allowed) {
      GPUMEM_DRIVER_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                         1, kernel_, device);
      state.large_clusters_allowed = true;
    }
  }

  // This is not SMs over cluster size: a cluster cannot span two GPCs, which differ between cards.
  unsigned resident_clusters(const Footprint& footprint) const {
    CUlaunchAttribute cluster = cluster_attribute(footprint.cluster);
    const CUlaunchConfig config = launch_config(footprint.cluster, footprint, nullptr, &cluster);
    int count = 0;
    GPUMEM_DRIVER_CALL(cuOccupancyMaxActiveClusters, &count, function(), &config);
    if (count < 1) {
      fail("no cluster of ", volume(footprint.cluster), " CTAs with ", footprint.shared_bytes,
           " bytes of shared memory each fits on this device");
    }
    return count;
  }

  CUfunction function() const { return reinterpret_cast<CUfunction>(kernel_); }

  const std::string name_;
  const std::string cubin_;
  std::unique_ptr<CUlib_st, decltype(Driver::cuLibraryUnload)> library_;
  CUkernel kernel_ = nullptr;
  std::vector<size_t> parameter_sizes_;

  // This lock is never held across a driver call, and is the only one that `launch` takes.
  std::mutex maps_mutex_;
  std::map<CUdevice, DeviceState> devices_;
  std::map<SetupKey, unsigned> max_grid_x_;  // It has an entry for each setup that is prepared.
};

// Kernels stay loaded, since nothing tells us when the last CUDA graph that holds one has gone.
class Kernels {
 public:
  // Never destroyed: XLA's threads may still be launching while the process exits.
  static Kernels& instance() {
    static auto* const kernels = new Kernels;
    return *kernels;
  }

  Kernel* loaded(const KernelImage& image) {
    const std::shared_lock lock(mutex_);
    return find(image);
  }

  Kernel& load(const KernelImage& image) {
    if (Kernel* kernel = loaded(image)) return *kernel;
    // Loading can wait for work on a device, which can be waiting for another thread's launch, so
    // no lock is held. The loser of a race unloads its copy, after the lock below is released.
    auto fresh = std::make_unique<Kernel>(image);
    const std::scoped_lock lock(mutex_);
    if (Kernel* kernel = find(image)) return *kernel;
    return *by_checksum_.emplace(image.crc32, std::move(fresh))->second;
  }

 private:
  // The caller holds `mutex_`.
  Kernel* find(const KernelImage& image) const {
    for (auto [entry, end] = by_checksum_.equal_range(image.crc32); entry != end; ++entry) {
      if (entry->second->is(image)) return entry->second.get();
    }
    return nullptr;
  }

  std::shared_mutex mutex_;
  std::multimap<uint32_t, std::unique_ptr<Kernel>> by_checksum_;
};

// Makes a stream's context current, whichever device this thread last served.
class StreamContext {
 public:
  explicit StreamContext(CUstream stream) {
    CUcontext context = nullptr;
    GPUMEM_DRIVER_CALL(cuStreamGetCtx, stream, &context);
    GPUMEM_DRIVER_CALL(cuCtxPushCurrent, context);
  }
  StreamContext(const StreamContext&) = delete;
  StreamContext& operator=(const StreamContext&) = delete;
  ~StreamContext() {
    CUcontext popped = nullptr;
    driver().cuCtxPopCurrent(&popped);
  }
};

}  // namespace

void prepare(const KernelSetup& setup) { Kernels::instance().load(setup.image).prepare(setup); }

void launch(const LaunchSpec& spec, CUstream stream) {
  Kernel* const target = Kernels::instance().loaded(spec.setup.image);
  if (target == nullptr) throw NotPrepared();
  const StreamContext context(stream);
  target->launch(spec, stream);
}

}  // namespace gpumem::launcher
