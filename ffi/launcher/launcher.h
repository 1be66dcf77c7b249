#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <utility>

#include "driver.h"
#include "kernel.h"
#include "launch_spec.h"

namespace gpumem::launcher {

// Launches any cubin on any stream, from any number of threads.
class Launcher {
 public:
  // The driver is not opened until the first launch.
  explicit Launcher(std::string driver_library) : driver_library_(std::move(driver_library)) {}

  // Throws InvalidLaunch or DriverError. Neither stops later launches from working.
  void launch(const LaunchSpec& spec, CUstream stream);

 private:
  const Driver& driver();
  Kernel& kernel(const Driver& driver, const KernelImage& image);
  Kernel* find_kernel(const KernelImage& image) const;

  const std::string driver_library_;
  std::mutex driver_mutex_;
  std::optional<Driver> driver_;

  // By checksum. Kernels stay loaded, since nothing tells us when the last CUDA graph that holds
  // one has gone.
  std::shared_mutex kernels_mutex_;
  std::multimap<uint32_t, std::unique_ptr<Kernel>> kernels_;
};

}  // namespace gpumem::launcher
