// Launches any cubin on any stream, from any number of threads. Both functions throw if the call is
// invalid or the driver refuses it, and neither error stops later calls from working.
#pragma once

#include <cuda.h>

#include "launch_spec.h"

namespace gpumem::launcher {

// Opens the driver, loads the kernel and sets it up on the device of the current context. Each step
// is done once, and may wait for running kernels.
void prepare(const KernelSetup& setup);

// Only enqueues: it loads nothing, sets nothing, and never waits for a `prepare` that does.
void launch(const LaunchSpec& spec, CUstream stream);

}  // namespace gpumem::launcher
