// The library's exported symbols, which Python registers as the stages of one XLA FFI target.
#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>

#include "custom_call.h"
#include "launch_error.h"
#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using namespace gpumem::launcher;

// The devices on which one custom call of one executable has been prepared. XLA prepares every call
// before every execution, even to replay a CUDA graph, and this lets the repeats return at once.
class PreparedDevices {
 public:
  static inline ffi::TypeId id{};

  bool contains(int32_t device) const { return (devices_ & bit(device)) != 0; }
  void insert(int32_t device) { devices_ |= bit(device); }

 private:
  // A device past the 64th is never remembered, which only costs time.
  static uint64_t bit(uint32_t device) { return device < 64 ? uint64_t{1} << device : 0; }

  std::atomic<uint64_t> devices_ = 0;
};

// Runs `stage`, and turns what it throws into a status that names the call's kernel.
template <class Stage>
ffi::Error status_of(const ffi::Dictionary& attributes, const Stage& stage) {
  const auto describe = [&](const std::exception& error) {
    auto name = attributes.get<std::string_view>("kernel");
    return "jax_gpumem could not launch " + printable(name.has_value() ? *name : "a kernel") +
           ": " + error.what();
  };
  try {
    stage();
    return ffi::Error::Success();
  } catch (const InvalidLaunch& error) {
    return ffi::Error::InvalidArgument(describe(error));
  } catch (const OutOfMemory& error) {
    return {ffi::ErrorCode::kResourceExhausted, describe(error)};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(describe(error));
  }
}

// XLA calls this when it compiles or deserialises a program, perhaps on a machine with no driver.
ffi::ErrorOr<std::unique_ptr<PreparedDevices>> instantiate() {
  return std::make_unique<PreparedDevices>();
}

// Loading a kernel can wait for a running collective, which can be waiting for this thread's next
// launch. So it is done here: XLA lets no device of a collective start until all are prepared.
ffi::Error prepare_once(ffi::Context context, int32_t device, ffi::Dictionary attributes) {
  // XLA skips `instantiate` for an executable that was serialised without a state, as those of
  // release 0.1.0 in JAX's compilation cache are.
  auto prepared = context.get<ffi::State<PreparedDevices>>();
  if (prepared.has_value() && (*prepared)->contains(device)) return ffi::Error::Success();
  ffi::Error status = status_of(attributes, [&] { prepare(decode_setup(attributes)); });
  if (prepared.has_value() && status.success()) (*prepared)->insert(device);
  return status;
}

ffi::Error execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return status_of(attributes,
                   [&] { launch(decode_launch(attributes, operands, results), stream); });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" XLA_FFI_TypeId* gpumem_state_type_id() { return &PreparedDevices::id; }

extern "C" const XLA_FFI_TypeInfo* gpumem_state_type_info() {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<PreparedDevices>();
  return &kInfo;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(gpumem_instantiate_v1, instantiate, ffi::Ffi::BindInstantiate());

XLA_FFI_DEFINE_HANDLER_SYMBOL(gpumem_prepare_v1, prepare_once,
                              ffi::Ffi::BindPrepare().Ctx().Ctx<ffi::DeviceOrdinal>().Attrs());

// XLA may capture the call in a CUDA graph, because it only enqueues a kernel on the stream.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gpumem_launch_v1, execute,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
#pragma GCC visibility pop
