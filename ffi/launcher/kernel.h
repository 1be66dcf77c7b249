#pragma once

#include <cuda.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "driver.h"
#include "launch_spec.h"

namespace gpumem::launcher {

struct Limits {
  int threads;
  int static_shared_bytes;
  int shared_bytes;  // Static and dynamic together.
};

// One loaded kernel, usable from any thread on any device: the driver's libraries belong to no
// context. Methods act on the calling thread's current context.
class Kernel {
 public:
  // Throws InvalidLaunch if the cubin does not match its checksum, or has too few parameters.
  explicit Kernel(const KernelImage& image);

  bool is(const KernelImage& image) const {
    return image.parameter_count == parameter_sizes_.size() && image.name == name_ &&
           image.cubin == cubin_;
  }

  std::span<const size_t> parameter_sizes() const { return parameter_sizes_; }

  // Makes every driver call that `launch` needs beforehand, unless that has been done.
  void prepare(const KernelSetup& setup);

  // Only enqueues, so it can be captured in a CUDA graph.
  void launch(const LaunchSpec& spec, void** arguments, CUstream stream);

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

  DeviceState& state_of(CUdevice device);
  std::optional<unsigned> max_grid_x(const SetupKey& key);
  Limits load_on(CUdevice device) const;
  void allow(const Footprint& footprint, CUdevice device, DeviceState& state);
  unsigned resident_clusters(const Footprint& footprint) const;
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

}  // namespace gpumem::launcher
