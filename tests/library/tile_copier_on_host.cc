// The tile copiers are plain C++, so the host can run them, one thread after another. Prints the
// shared tile after the copy in, then the padded matrix after the copy out.
#include <cstring>
#include <iostream>

// NOLINTBEGIN(bugprone-reserved-identifier): these stand in for CUDA's.
#define __device__
#define __host__
#define __forceinline__ inline
// NOLINTEND(bugprone-reserved-identifier)
constexpr struct {
  unsigned x;
} threadIdx{};

#include "gpumem/tile_copier.cuh"

int main() {
  using gpumem::u16;
  using Mode128B = gpumem::Swizzle<3, 3, 3>;
  constexpr unsigned kRows = 16;
  constexpr unsigned kStride = 72;
  constexpr unsigned kThreads = 40;
  using In =
      gpumem::GenericToSharedTileCopier<gpumem::RowMajorThreads<4, 8>, 8, Mode128B, kThreads>;
  using Out =
      gpumem::SharedToGenericTileCopier<gpumem::ColumnMajorThreads<8, 4>, 2, Mode128B, kThreads>;

  alignas(16) u16 source[kRows * kStride];
  alignas(16) u16 destination[kRows * kStride] = {};
  for (unsigned i = 0; i < kRows * kStride; ++i) source[i] = i + 1;
  gpumem::SharedTile<u16, kRows, 64, Mode128B> tile{};

  for (unsigned thread = 0; thread < kThreads; ++thread) In::copy(tile, source, kStride, thread);
  // Thread 1 is left out, to show which elements it owns. Thread 33 must not stand in for it.
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    if (thread != 1) Out::copy(destination, kStride, tile, thread);
  }
  for (const u16 value : tile.elements) std::cout << value << ' ';
  for (const u16 value : destination) std::cout << value << ' ';
}
