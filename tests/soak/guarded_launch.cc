// An FFI handler that calls another, with each result moved to the middle of a larger allocation.
//
// A call with n results becomes one with n more operands and n more results. Those are the larger
// allocations, each aliased to its twin. The first n results give only their shapes.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler* inner = nullptr;
int64_t offset = 0;

}  // namespace

extern "C" void wrap_handler(XLA_FFI_Handler* handler, int64_t guard_bytes) {
  inner = handler;
  offset = guard_bytes;
}

// XLA's query for metadata has no buffers, and so passes through as it is.
extern "C" XLA_FFI_Error* guarded_launch(XLA_FFI_CallFrame* frame) {
  const int64_t count = frame->rets.size / 2;
  std::vector<XLA_FFI_Buffer> moved(count);
  std::vector<void*> results(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto* allocation = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[count + i]);
    moved[i] = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]);
    moved[i].data = static_cast<std::byte*>(allocation->data) + offset;
    results[i] = &moved[i];
  }
  XLA_FFI_CallFrame call = *frame;
  call.args.size -= count;
  call.rets.size = count;
  call.rets.rets = results.data();
  return inner(&call);
}
