#include "driver.h"

#include <dlfcn.h>

#include "launch_error.h"

namespace gpumem::launcher {
namespace {

template <class Function>
void resolve(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) {
    fail<DriverError>("the CUDA driver lacks ", symbol, "; update the NVIDIA driver");
  }
}

}  // namespace

Driver::Driver(const char* library) {
  // Never closed: XLA uses the same library until the process ends.
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) fail<DriverError>("cannot load the CUDA driver: ", dlerror());

#define GPUMEM_SYMBOL(name) #name
#define GPUMEM_RESOLVE(name) resolve(handle, GPUMEM_SYMBOL(name), name);
  GPUMEM_DRIVER_FUNCTIONS(GPUMEM_RESOLVE)
#undef GPUMEM_RESOLVE
#undef GPUMEM_SYMBOL
}

void Driver::check(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* description = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      cuGetErrorString(result, &description) != CUDA_SUCCESS) {
    fail<DriverError>(call, " failed with error ", static_cast<int>(result));
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail<OutOfMemory>(call, " failed with ", name, ": ", description);
  }
  fail<DriverError>(call, " failed with ", name, ": ", description);
}

}  // namespace gpumem::launcher
