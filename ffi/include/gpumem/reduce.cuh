// Reduces one value from each thread over a warp, a CTA or a cluster, as a row kernel must.
//
// A value is a number or a small struct, of a multiple of 4 bytes. `combine(earlier, later)` must
// be associative, but need not commute or have an identity. Values are combined in a fixed tree,
// in the order of ranks and then of threads, so every thread gets the same bits, on every run.
#pragma once

#include "gpumem/cluster.cuh"
#include "gpumem/common.cuh"
#include "gpumem/detail/require.cuh"
#include "gpumem/detail/words.cuh"
#include "gpumem/distributed_shared.cuh"
#include "gpumem/fence.cuh"
#include "gpumem/mbarrier.cuh"
#include "gpumem/vector.cuh"
#include "gpumem/warp.cuh"

namespace gpumem {

struct Sum {
  template <class T>
  GPUMEM_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// Max and Min pass over NaN, as fmaxf does.
struct Max {
  template <class T>
  GPUMEM_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Min {
  template <class T>
  GPUMEM_DEVICE T operator()(T a, T b) const {
    return min(a, b);
  }
};

namespace detail {

template <class T>
GPUMEM_DEVICE T value_of_lane(const T& value, u32 lane) {
  auto bits = bit_cast<WordsOf<T>>(value);
#pragma unroll
  for (u32 i = 0; i < WordsOf<T>::kCount; ++i) {
    bits.words[i] = __shfl_sync(~0U, bits.words[i], static_cast<i32>(lane));
  }
  return bit_cast<T>(bits);
}

// Leaves the reduction of lanes 0 to Count - 1 in lane 0. If `Count` is a power of two, it does
// the same for each later run of that many lanes.
template <u32 Count, class T, class Combine>
GPUMEM_DEVICE T reduce_into_first_lane(T value, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < Count; distance *= 2) {
    const u32 partner = lane_index() ^ distance;
    const T later = value_of_lane(value, partner);
    if (is_power_of_two(Count) || partner < Count) value = combine(value, later);
  }
  return value;
}

// The whole warp calls it, and every lane gets the result.
template <class T, u32 Count, class Combine>
GPUMEM_DEVICE T reduce_partials(const WordsOf<T> (&partials)[Count], Combine combine) {
  constexpr u32 kPerLane = ceil_div(Count, kWarpSize);
  constexpr u32 kLanes = ceil_div(Count, kPerLane);
  const auto partial = [&](u32 i) { return bit_cast<T>(WordsOf<T>(partials[i])); };
  const u32 first = lane_index() % kLanes * kPerLane;
  T value = partial(first);
#pragma unroll
  for (u32 i = 1; i < kPerLane; ++i) {
    if (Count % kPerLane == 0 || first + i < Count) value = combine(value, partial(first + i));
  }
  return value_of_lane(reduce_into_first_lane<kLanes>(value, combine), 0);
}

}  // namespace detail

// Reduces over each run of `Lanes` lanes. The whole warp calls it.
template <u32 Lanes = kWarpSize, class T, class Combine>
GPUMEM_DEVICE T warp_reduce(const T& value, Combine combine) {
  static_assert(is_power_of_two(Lanes) && Lanes <= kWarpSize,
                "a warp reduces over 1, 2, 4, 8, 16 or 32 lanes");
  // One lane's result is shared, since the others take the operands in other orders.
  return detail::value_of_lane(detail::reduce_into_first_lane<Lanes>(value, combine),
                               lane_index() / Lanes * Lanes);
}

// Reduces over `Warps` warps of a CTA (sm_80). It lives in shared memory, needs no initialising,
// and may be used any number of times.
//
// With a `BarrierId` of 0, those are all the CTA's warps. Otherwise they meet as in sync_warps.
template <class T, u32 Warps, u32 BarrierId = 0>
class CtaReduction {
  static_assert(Warps >= 1 && Warps <= 32, "a CTA holds 1 to 32 warps");

 public:
  // Every thread of the warps calls it. `warp` numbers them from 0.
  template <class Combine>
  GPUMEM_DEVICE T reduce(const T& value, Combine combine,
                         u32 warp = threadIdx.x / kWarpSize % Warps) {
    if constexpr (Warps == 1) return warp_reduce(value, combine);
    const T partial = detail::reduce_into_first_lane<kWarpSize>(value, combine);
    if (lane_index() == 0) partials_[warp] = bit_cast<detail::WordsOf<T>>(partial);
    sync();
    const T total = detail::reduce_partials(partials_, combine);
    sync();  // Every warp has read the partials before the next call overwrites them.
    return total;
  }

 private:
  static GPUMEM_DEVICE void sync() {
    if constexpr (BarrierId == 0) {
      __syncthreads();
    } else {
      sync_warps<BarrierId, Warps>();
    }
  }

  detail::WordsOf<T> partials_[Warps];
};

// Reduces over `Warps` warps of each of a cluster's `Ctas` CTAs (sm_90). It lives in shared
// memory, and may be used any number of times.
//
// Each warp sends its partial result to every CTA, and waits until its own CTA has them all. No
// CTA reads a peer, and none returns while a store to it is in flight. So a CTA may exit straight
// after a call, with no cluster barrier.
template <class T, u32 Warps, u32 Ctas>
class ClusterReduction {
  static_assert(Warps >= 1 && Warps <= 32, "a CTA holds 1 to 32 warps");
  static_assert(Ctas >= 1 && Ctas <= 16, "a cluster holds 1 to 16 CTAs");
  using Target = detail::TargetOf<Ctas>;
  using Partial = detail::WordsOf<T>;

 public:
  // One thread of each CTA calls it, and then the cluster meets at cluster_sync_shared().
  GPUMEM_DEVICE void init() {
    for (Mbarrier& barrier : landed_) barrier.init(Warps);
    for (u32& count : calls_) count = 0;
    fence_mbarrier_init<Target>();
  }

  // Every thread of the warps calls it, in every CTA. `warp` numbers a CTA's warps from 0.
  template <class Combine>
  GPUMEM_DEVICE T reduce(const T& value, Combine combine,
                         u32 warp = threadIdx.x / kWarpSize % Warps,
                         SourceLocation caller = SourceLocation::here()) {
    const u32 call = detail::value_of_lane(lane_index() == 0 ? calls_[warp]++ : 0, 0);
    // Two buffers are enough: a warp that starts call n + 2 has had every warp's partial for call
    // n + 1, which each sent after it had read those of call n.
    auto& partials = partials_[call % 2];
    Mbarrier& landed = landed_[call % 2];
    send(bit_cast<Partial>(warp_reduce(value, combine)), partials, landed, warp);
    landed.wait<Target>(call / 2 % 2, caller);
    const T total = detail::reduce_partials(partials, combine);
    __syncwarp();  // Every lane has read before any sends again.
    return total;
  }

 private:
  static GPUMEM_DEVICE void send(const Partial& partial, Partial* partials, Mbarrier& landed,
                                 u32 warp) {
    if constexpr (Ctas == 1) {  // st.async needs a real cluster.
      if (lane_index() != 0) return;
      partials[warp] = partial;
      landed.arrive();
    } else {
      if (lane_index() == 0) landed.arrive_and_expect_bytes<Target>(Ctas * sizeof(Partial));
      Partial* slot = &partials[block_rank_in_cluster<Target>() * Warps + warp];
      if (lane_index() < Ctas) store_async_to_cta(slot, partial, landed, lane_index());
    }
  }

  Partial partials_[2][Ctas * Warps];
  Mbarrier landed_[2];
  u32 calls_[Warps];
};

}  // namespace gpumem
