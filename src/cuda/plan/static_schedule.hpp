#pragma once

#include <optional>

#include "cuda/kernels/static_schedule.hpp"

namespace rapt::cuda {

/// A schedule with small shares, for a GPU that holds `resident` blocks at once, of which `whole`
/// get a whole share. A block's items are all the same modulo `period`. Empty if the items are too
/// few to be cut so finely.
inline std::optional<StaticSchedule> tapered_schedule(i64 items, int resident, int whole,
                                                      i64 period) {
  // Measured on an H100. With 16 multiprocessors held, three pieces keep a kernel within 1.25 times
  // its time alone; more do better there, but cost 1 to 3% on an idle GPU.
  constexpr int kPieces = 3;
  // Each small block pays for its own start, so together they get less than their places' share.
  constexpr i64 kPlaceShare = StaticSchedule::kWholeShare * 92 / 100;
  const i64 large = whole / period * period;
  const i64 small = round_up((resident - large) * kPieces, period);
  if (large == 0 || items < i64{resident} * kPieces * 2) return {};
  StaticSchedule schedule{.large = static_cast<u32>(large),
                          .small = static_cast<u32>(small),
                          .small_share = static_cast<u32>((resident - large) * kPlaceShare / small),
                          .items = items};
  const i64 shares = schedule.shares_before(schedule.blocks());
  schedule.split = (items * StaticSchedule::kWholeShare + shares / 2) / shares * large;
  if (items - schedule.split < small) return {};
  return schedule;
}

}  // namespace rapt::cuda
