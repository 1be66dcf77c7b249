#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "driver.h"
#include "kernel.h"
#include "launch_spec.h"

namespace gpumem::launcher {

// Launches any cubin on any stream, from any number of threads. Its methods throw InvalidLaunch or
// DriverError, and neither stops later calls from working.
class Launcher {
 public:
  // Opens the driver, loads the kernel and sets it up on the device of the current context. Each
  // step is done once, and may wait for running kernels.
  void prepare(const KernelSetup& setup);

  // Only enqueues: it loads nothing, sets nothing, and never waits for a `prepare` that does.
  void launch(const LaunchSpec& spec, CUstream stream);

 private:
  const Driver& driver();
  Kernel& load_kernel(const KernelImage& image);
  Kernel* loaded_kernel(const KernelImage& image);
  // The caller holds `kernels_mutex_`.
  Kernel* find_kernel(const KernelImage& image) const;

  std::mutex driver_mutex_;
  std::optional<Driver> driver_;

  // The key is the checksum. Kernels stay loaded, since nothing tells us when the last CUDA graph
  // that holds one has gone.
  std::shared_mutex kernels_mutex_;
  std::multimap<uint32_t, std::unique_ptr<Kernel>> kernels_;
};

}  // namespace gpumem::launcher
