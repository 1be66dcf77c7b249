// This has a file of its own so that the tests can link the launcher to a fake driver instead.
#include "driver.h"

namespace gpumem::launcher {

const char* driver_library() { return "libcuda.so.1"; }

}  // namespace gpumem::launcher
