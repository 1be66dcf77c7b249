#include "driver.h"

#include <dlfcn.h>

#include "launch_error.h"

namespace gpumem::launcher {
namespace {

template <class Function>
void resolve(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) {
    fail<std::runtime_error>("the CUDA driver lacks ", symbol, "; update the NVIDIA driver");
  }
}

Driver open_driver() {
  // Never closed: XLA uses the same library until the process ends.
  void* handle = dlopen(driver_library(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) fail<std::runtime_error>("cannot load the CUDA driver: ", dlerror());

  Driver opened;
#define GPUMEM_SYMBOL(name) #name
#define GPUMEM_RESOLVE(name) resolve(handle, GPUMEM_SYMBOL(name), opened.name);
  GPUMEM_DRIVER_FUNCTIONS(GPUMEM_RESOLVE)
#undef GPUMEM_RESOLVE
#undef GPUMEM_SYMBOL
  return opened;
}

}  // namespace

[[gnu::weak]] const char* driver_library() { return "libcuda.so.1"; }

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* description = nullptr;
  if (driver().cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      driver().cuGetErrorString(result, &description) != CUDA_SUCCESS) {
    fail<std::runtime_error>(call, " failed with error ", static_cast<int>(result));
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail<OutOfMemory>(call, " failed with ", name, ": ", description);
  }
  fail<std::runtime_error>(call, " failed with ", name, ": ", description);
}

}  // namespace gpumem::launcher
