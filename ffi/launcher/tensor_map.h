#pragma once

#include <cuda.h>

#include "launch_spec.h"

namespace gpumem::launcher {

// Throws InvalidLaunch with the hardware rule that the map breaks; the driver would say only
// "invalid argument".
CUtensorMap encode_tensor_map(const TensorMapParameter& parameter);

}  // namespace gpumem::launcher
