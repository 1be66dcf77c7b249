// The boundary with XLA: a custom call's buffers and attributes in, an XLA status out.
#pragma once

#include <cuda.h>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace gpumem::launcher {

// Both functions decode the call, whose format docs/launcher.md specifies. Neither throws.

// Loads the call's kernel and sets it up, on the device of the current context.
xla::ffi::Error prepare_custom_call(Launcher& launcher, const xla::ffi::Dictionary& attributes);

// Launches a call that has been prepared on the stream's device.
xla::ffi::Error run_custom_call(Launcher& launcher, CUstream stream,
                                const xla::ffi::RemainingArgs& operands,
                                const xla::ffi::RemainingRets& results,
                                const xla::ffi::Dictionary& attributes);

}  // namespace gpumem::launcher
