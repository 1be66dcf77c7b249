// The library's one exported symbol, which Python registers as an XLA FFI target.
#include <cuda.h>

#include "custom_call.h"
#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

ffi::Error launch(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  // Never destroyed: XLA's threads may still be launching while the process exits.
  static auto* const launcher = new gpumem::launcher::Launcher("libcuda.so.1");
  return gpumem::launcher::run_custom_call(*launcher, stream, operands, results, attributes);
}

}  // namespace

#pragma GCC visibility push(default)
// XLA may capture the call in a CUDA graph, because it only enqueues a kernel on the stream.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gpumem_launch_v1, launch,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
#pragma GCC visibility pop
