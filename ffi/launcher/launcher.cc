#include "launcher.h"

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <variant>
#include <vector>

#include "driver.h"
#include "kernel.h"
#include "launch_error.h"
#include "tensor_map.h"

namespace gpumem::launcher {
namespace {

// The key is the checksum. Kernels stay loaded, since nothing tells us when the last CUDA graph
// that holds one has gone. Not even exit destroys them: XLA's threads may still be launching then.
auto& kernels = *new std::multimap<uint32_t, std::unique_ptr<Kernel>>;
auto& kernels_mutex = *new std::shared_mutex;

// The caller holds `kernels_mutex`.
Kernel* find_kernel(const KernelImage& image) {
  for (auto [entry, end] = kernels.equal_range(image.crc32); entry != end; ++entry) {
    if (entry->second->is(image)) return entry->second.get();
  }
  return nullptr;
}

Kernel* loaded_kernel(const KernelImage& image) {
  const std::shared_lock lock(kernels_mutex);
  return find_kernel(image);
}

Kernel& load_kernel(const KernelImage& image) {
  if (Kernel* loaded = loaded_kernel(image)) return *loaded;
  // Loading can wait for work on a device, which can be waiting for another thread's launch, so
  // no lock is held. The loser of a race unloads its copy, after the lock below is released.
  auto fresh = std::make_unique<Kernel>(image);
  const std::scoped_lock lock(kernels_mutex);
  if (Kernel* loaded = find_kernel(image)) return *loaded;
  return *kernels.emplace(image.crc32, std::move(fresh))->second;
}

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

void prepare(const KernelSetup& setup) { load_kernel(setup.image).prepare(setup); }

void launch(const LaunchSpec& spec, CUstream stream) {
  Kernel* const target = loaded_kernel(spec.setup.image);
  if (target == nullptr) throw NotPrepared();
  const StreamContext context(stream);

  // The driver reads as many arguments, and as many bytes of each, as the kernel declares. If that
  // is more than we have, it meets the null at the end and refuses the launch.
  const auto sizes = target->parameter_sizes();
  std::vector<CUtensorMap> maps(sizes.size());
  std::vector<void*> arguments(sizes.size() + 1, nullptr);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto* bytes = std::get_if<std::string>(&spec.parameters[i]);
    if (bytes == nullptr)
      maps[i] = encode_tensor_map(std::get<TensorMapParameter>(spec.parameters[i]));
    const size_t size = bytes == nullptr ? sizeof(maps[i]) : bytes->size();
    if (size != sizes[i]) {
      fail("its parameter ", i, " takes ", sizes[i], " bytes, but was given ", size);
    }
    arguments[i] =
        bytes == nullptr ? static_cast<void*>(&maps[i]) : const_cast<char*>(bytes->data());
  }
  target->launch(spec, arguments.data(), stream);
}

}  // namespace gpumem::launcher
