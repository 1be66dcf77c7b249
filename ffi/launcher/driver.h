// The CUDA driver, opened at run time so that the launcher loads on a machine without one.
#pragma once

#include <cuda.h>

namespace gpumem::launcher {

// X(name): every driver function that the launcher calls. cuda.h maps some of these names to
// versioned symbols (cuCtxPushCurrent_v2); the macros here expand them the same way.
#define GPUMEM_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetDevice)                \
  X(cuCtxPopCurrent)               \
  X(cuCtxPushCurrent)              \
  X(cuDeviceGetAttribute)          \
  X(cuDriverGetVersion)            \
  X(cuFuncLoad)                    \
  X(cuGetErrorName)                \
  X(cuGetErrorString)              \
  X(cuKernelGetAttribute)          \
  X(cuKernelGetFunction)           \
  X(cuKernelGetParamInfo)          \
  X(cuKernelSetAttribute)          \
  X(cuLaunchKernelEx)              \
  X(cuLibraryGetKernel)            \
  X(cuLibraryLoadData)             \
  X(cuLibraryUnload)               \
  X(cuOccupancyMaxActiveClusters)  \
  X(cuStreamGetCtx)                \
  X(cuTensorMapEncodeIm2col)       \
  X(cuTensorMapEncodeTiled)

// The name to open the driver by. The tests define it too, in order to open a fake one.
const char* driver_library();

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define GPUMEM_DECLARE(name) decltype(&::name) name = nullptr;
  GPUMEM_DRIVER_FUNCTIONS(GPUMEM_DECLARE)
#undef GPUMEM_DECLARE
};

// The first call that succeeds opens it. It throws if it or a function of it is missing.
const Driver& driver();

// Throws an error that names `call`, unless it succeeded.
void check(CUresult result, const char* call);

#define GPUMEM_DRIVER_CALL(name, ...) check(driver().name(__VA_ARGS__), #name)

}  // namespace gpumem::launcher
