#pragma once

#include <optional>

#include "cuda/kernels/static_schedule.hpp"

namespace rapt::cuda {

/// A schedule with small CTAs, for a GPU that holds `resident` CTAs at once. A CTA's work tiles are
/// all the same modulo `period`. Empty if the work tiles are too few to be divided so finely.
inline std::optional<StaticSchedule> tapered_schedule(i64 work_tiles, int resident, int max_large,
                                                      i64 period) {
  // Measured on an H100. With 16 SMs held, three small CTAs in place of a large one keep a kernel
  // within 1.25 times its time alone. More do better there, but cost 1 to 3% on an idle GPU.
  constexpr int kSmallPerLarge = 3;
  // Each small CTA pays for its own prologue, so together they get less than a full load.
  constexpr i64 kReplacedLoad = StaticSchedule::kFullLoad * 92 / 100;
  const i64 large = max_large / period * period;
  const i64 small = round_up((resident - large) * kSmallPerLarge, period);
  if (large == 0 || work_tiles < i64{resident} * kSmallPerLarge * 2) return {};
  StaticSchedule schedule{
      .large = static_cast<u32>(large),
      .small = static_cast<u32>(small),
      .small_load = static_cast<u32>((resident - large) * kReplacedLoad / small),
      .work_tiles = work_tiles};
  const i64 total_load = schedule.load_before(schedule.blocks());
  schedule.large_work_tiles =
      (work_tiles * StaticSchedule::kFullLoad + total_load / 2) / total_load * large;
  if (work_tiles - schedule.large_work_tiles < small) return {};
  return schedule;
}

}  // namespace rapt::cuda
