// The boundary with XLA: a custom call's buffers and attributes in, an XLA status out.
#pragma once

#include <cuda.h>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace gpumem::launcher {

// Decodes the call, whose format docs/launcher.md specifies, and launches it. It never throws.
xla::ffi::Error run_custom_call(Launcher& launcher, CUstream stream,
                                const xla::ffi::RemainingArgs& operands,
                                const xla::ffi::RemainingRets& results,
                                const xla::ffi::Dictionary& attributes);

}  // namespace gpumem::launcher
