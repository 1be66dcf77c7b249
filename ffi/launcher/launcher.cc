#include "launcher.h"

#include <cstddef>
#include <span>
#include <variant>
#include <vector>

#include "launch_error.h"
#include "tensor_map.h"

namespace gpumem::launcher {
namespace {

// Makes a stream's context current, whichever device this thread last served.
class StreamContext {
 public:
  StreamContext(const Driver& driver, CUstream stream) : driver_(driver) {
    CUcontext context = nullptr;
    GPUMEM_DRIVER_CALL(driver_, cuStreamGetCtx, stream, &context);
    GPUMEM_DRIVER_CALL(driver_, cuCtxPushCurrent, context);
  }
  StreamContext(const StreamContext&) = delete;
  StreamContext& operator=(const StreamContext&) = delete;
  ~StreamContext() {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
  }

 private:
  const Driver& driver_;
};

// Gives the bytes of one kernel argument. A tensor map's are put in `storage`.
struct ArgumentBytes {
  using Bytes = std::span<const std::byte>;

  Bytes operator()(const BytesParameter& p) const { return std::as_bytes(std::span(p.bytes)); }
  Bytes operator()(const PointerParameter& p) const { return of(p.pointer); }
  Bytes operator()(const DimensionParameter& p) const { return of(p.size); }
  Bytes operator()(const TensorMapParameter& p) const {
    storage = encode_tensor_map(driver, p);
    return of(storage);
  }

  template <class T>
  static Bytes of(const T& value) {
    return std::as_bytes(std::span(&value, 1));
  }

  const Driver& driver;
  CUtensorMap& storage;
};

}  // namespace

void Launcher::prepare(const KernelSetup& setup) { load_kernel(setup.image).prepare(setup); }

void Launcher::launch(const LaunchSpec& spec, CUstream stream) {
  Kernel* const target = loaded_kernel(spec.setup.image);
  if (target == nullptr) throw NotPrepared();
  const Driver& cuda = driver();
  const StreamContext context(cuda, stream);

  // The driver reads as many arguments, and as many bytes of each, as the kernel declares. If that
  // is more than we have, it meets the null at the end and refuses the launch.
  const auto sizes = target->parameter_sizes();
  std::vector<CUtensorMap> maps(sizes.size());
  std::vector<void*> arguments(sizes.size() + 1, nullptr);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto bytes =
        std::visit(ArgumentBytes{.driver = cuda, .storage = maps[i]}, spec.parameters[i]);
    if (bytes.size() != sizes[i]) {
      fail("its parameter ", i, " takes ", sizes[i], " bytes, but was given ", bytes.size());
    }
    arguments[i] = const_cast<std::byte*>(bytes.data());
  }
  target->launch(spec, arguments.data(), stream);
}

const Driver& Launcher::driver() {
  const std::scoped_lock lock(driver_mutex_);
  return driver_ ? *driver_ : driver_.emplace(driver_library());
}

Kernel& Launcher::load_kernel(const KernelImage& image) {
  if (Kernel* loaded = loaded_kernel(image)) return *loaded;
  // Loading can wait for work on a device, which can be waiting for another thread's launch, so
  // no lock is held. The loser of a race unloads its copy, after the lock below is released.
  auto fresh = std::make_unique<Kernel>(driver(), image);
  const std::scoped_lock lock(kernels_mutex_);
  if (Kernel* loaded = find_kernel(image)) return *loaded;
  return *kernels_.emplace(image.crc32, std::move(fresh))->second;
}

Kernel* Launcher::loaded_kernel(const KernelImage& image) {
  const std::shared_lock lock(kernels_mutex_);
  return find_kernel(image);
}

Kernel* Launcher::find_kernel(const KernelImage& image) const {
  auto [entry, end] = kernels_.equal_range(image.crc32);
  for (; entry != end; ++entry) {
    if (entry->second->is(image)) return entry->second.get();
  }
  return nullptr;
}

}  // namespace gpumem::launcher
