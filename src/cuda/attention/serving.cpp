// Planning sees three sizes of a step: its sequences, its queries and its keys. There are too many
// triples to plan them all, but a few dozen kernels serve them, each over a wide region. So this
// plans a grid, which is complete where the sizes are small, and has the points at which planners
// treat a packed batch specially: where the sequences divide its queries.

#include "cuda/attention/serving.hpp"

#include <algorithm>
#include <set>

#include "core/serving_backend.hpp"

namespace rapt::cuda {
namespace {

/// From 1 to `most`, each greater than the last by 1 or by one part in `parts`.
std::set<int> sizes_up_to(int most, int parts) {
  std::set<int> sizes;
  for (int size = 1; size < most; size += std::max(size / parts, 1)) sizes.insert(size);
  if (most > 0) sizes.insert(most);
  return sizes;
}

std::set<int> query_counts(const Side& largest, int sequences) {
  constexpr int kMostEvenQueries = 17;
  std::set<int> counts = sizes_up_to(largest.rows, 8);
  for (int each = 1; largest.packed && each <= kMostEvenQueries; ++each) {
    if (i64{each} * sequences <= largest.rows) counts.insert(each * sequences);
  }
  return counts;
}

}  // namespace

bool KernelSet::add(const Problem& problem, const DeviceLimits& limits) {
  const std::size_t before = kernels_.size();
  const DryRuns runs(problem, plan_schemes(problem, limits));
  for (const KernelSpec& spec : runs.kernels()) {
    const auto is_same = [&](const OwnedSpec& other) { return same_kernel(other.spec(), spec); };
    if (std::ranges::none_of(kernels_, is_same)) kernels_.emplace_back(spec);
  }
  return kernels_.size() > before;
}

std::vector<KernelSpec> KernelSet::specs() const {
  std::vector<KernelSpec> specs(kernels_.size());
  std::ranges::transform(kernels_, specs.begin(), &OwnedSpec::spec);
  return specs;
}

KernelSet serving_kernels(const Problem& largest, const DeviceLimits& limits) {
  const int page_size = largest.paging ? largest.paging->page_size : 1;
  const std::set<int> page_counts = sizes_up_to(largest.k.rows / page_size, 3);
  KernelSet kernels;
  Problem step = largest;
  for (const int sequences : sizes_up_to(largest.inner, 8)) {
    step.inner = sequences;
    for (const int queries : query_counts(largest.q, sequences)) {
      step.q.rows = queries;
      for (const int pages : page_counts) {
        step.k.rows = pages * page_size;
        if (step.paging) step.paging->pages = pages;
        kernels.add(step, limits);
      }
    }
  }
  return kernels;
}

void warm_serving(const Problem& largest) {
  constexpr std::size_t kAtOnce = 8;  // Each compilation has a thread, and needs much memory.
  const int device = largest.device.index;
  const KernelSet kernels = serving_kernels(largest, planning_limits(device));
  const std::vector<KernelSpec> specs = kernels.specs();
  for (std::size_t first = 0; first < specs.size(); first += kAtOnce) {
    load_kernels(device, std::span(specs).subspan(first, std::min(kAtOnce, specs.size() - first)));
  }
}

}  // namespace rapt::cuda
