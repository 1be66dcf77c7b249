// One role's position in a ring of buffers. It carries on from tile to tile.
#pragma once

#include "gpumem/common.cuh"

namespace gpumem {

template <u32 Stages>
struct RingCursor {
  GPUMEM_DEVICE void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  GPUMEM_DEVICE void advance(u32 count) {
    parity ^= (stage + count) / Stages % 2;
    stage = (stage + count) % Stages;
  }

  u32 stage = 0;
  u32 parity = 0;  // Flips on each lap of the ring.
};

}  // namespace gpumem
