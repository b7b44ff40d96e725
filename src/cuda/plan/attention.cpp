#include "cuda/plan/attention.hpp"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "cuda/plan/hopper.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {
namespace {

void require_supported(const Problem& problem, const DeviceLimits& limits) {
  const auto refuse = [](const std::string& message) {
    throw Error(Error::Kind::unsupported, "attention: " + message);
  };
  if (limits.architecture != 90) {
    refuse("this GPU has compute capability " + std::to_string(limits.architecture / 10) + "." +
           std::to_string(limits.architecture % 10) + ", and attention needs 9.0 (Hopper)");
  }
  if (problem.type == Scalar::float32) {
    refuse("q is float32, and on a GPU it must be float16 or bfloat16");
  }
  if (const int widest = std::max(problem.head_dim, problem.value_dim);
      widest > hopper::kMaxHeadDim) {
    refuse(std::string(widest == problem.head_dim ? "q" : "v") + " has head size " +
           std::to_string(widest) + ", and on a GPU it may be at most 256");
  }
}

template <class Config>
int resident_blocks(const Config& config, const DeviceLimits& limits) {
  return limits.multiprocessors * config.groups.blocks_per_sm();
}

BiasGradientChoice choose_bias_gradient(const Problem& problem, const DeviceLimits& limits,
                                        int which, const Shape& bias) {
  const auto config = hopper::bias_gradient_config(problem, limits, which);
  const int resident = resident_blocks(config, limits);
  const BiasGradientWork work =
      bias_gradient_work(problem, bias, config.queries(), config.keys, resident);
  return {.config = config,
          .work = work,
          .parts = work.chunks * (bias.rows == 1 ? config.groups.consumer_warps() : 1),
          .blocks = static_cast<int>(std::min<i64>(work.items(), resident))};
}

BackwardChoice choose_backward(const Problem& problem, const DeviceLimits& limits) {
  auto config = hopper::backward_config(problem, limits, false);
  const int resident = resident_blocks(config, limits);
  const int splits = backward_splits(problem, config.kQueries, config.keys(), resident);
  config.split = splits > 1;
  BackwardChoice choice{.config = config,
                        .work = backward_work(problem, limits, config.keys(), splits, resident),
                        .splits = splits,
                        .prepare = {.value_dim = config.value_dim,
                                    .queries = config.kQueries,
                                    .keys = config.keys(),
                                    .type = problem.type,
                                    .mask = config.scores.mask,
                                    .dropout = config.scores.dropout,
                                    .sinks = problem.has_sinks},
                        .prepare_work = prepare_work(problem, config.kQueries),
                        .query_tiles = number_tiles(problem, problem.q, config.kQueries),
                        .key_tiles = number_tiles(problem, problem.k, config.keys()),
                        .sums_dq = problem.k.rows > config.keys(),
                        .bias = {}};
  if (!config.makes_dv) {
    choice.dv_config = hopper::backward_config(problem, limits, true);
    choice.dv_config->split = config.split;
  }
  for (int which = 0; which < 2; ++which) {
    if (const auto& bias = problem.bias.at(which); bias && bias->gradient) {
      choice.bias.at(which) = choose_bias_gradient(problem, limits, which, bias->shape);
    }
  }
  if (const char* t = std::getenv("TG")) choice.work.schedule.together = std::atoi(t);
  return choice;
}

}  // namespace

AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits) {
  require_supported(problem, limits);
  const auto config = hopper::forward_config(problem, limits);
  AttentionChoice choice{
      .forward = {config,
                  forward_work(problem, limits, config.queries(), resident_blocks(config, limits))},
      .backward = {},
      .packs_mask = problem.mask && !problem.mask_is_packed,
      .pads = config.head_dim != problem.head_dim || config.value_dim != problem.value_dim};
  if (const char* t = std::getenv("TH")) choice.forward.work.schedule.together = std::atoi(t);
  choice.indexes = problem.ragged() || choice.forward.work.claims;
  if (problem.training) choice.backward = choose_backward(problem, limits);
  return choice;
}

std::vector<KernelSpec> AttentionChoice::kernels() const {
  std::vector<KernelSpec> specs{spec_of(forward.config)};
  if (indexes) specs.push_back(spec_of(kIndexConfig));
  if (packs_mask) specs.push_back(spec_of(kPackMaskConfig));
  if (pads || forward.config.bias_slots > 0) {
    for (const CopyConfig& config : kCopyConfigs) specs.push_back(spec_of(config));
  }
  if (!backward) return specs;
  specs.push_back(spec_of(backward->config));
  if (backward->dv_config) specs.push_back(spec_of(*backward->dv_config));
  specs.push_back(spec_of(backward->prepare));
  for (const auto& bias : backward->bias) {
    if (bias) specs.push_back(spec_of(bias->config));
  }
  if (backward->bias[0] || backward->bias[1] || backward->prepare.sinks) {
    specs.push_back(spec_of(kSumFewParts));
    specs.push_back(spec_of(kSumManyParts));
  }
  return specs;
}

std::string describe(const AttentionChoice& choice, const Problem& problem,
                     const DeviceLimits& limits) {
  std::ostringstream text;
  const auto kernel = [&](const char* name, const auto& config, int queries, int keys, int blocks) {
    text << "\n"
         << name << ": tiles of " << queries << " queries x " << keys << " keys, "
         << config.groups.consumers << " consumer warpgroup(s), " << config.shared_bytes() / 1024
         << " KB of shared memory, " << blocks << " persistent block(s)";
  };
  text << "Hopper kernels (wgmma, TMA), as the GPU has compute capability "
       << limits.architecture / 10 << "." << limits.architecture % 10;
  if (problem.ragged()) text << "\nlengths: read on the device, longest sequences first";
  if (choice.packs_mask) text << "\nmask: packed on each call; pack_mask does it once";
  if (choice.pads) text << "\ncopies: head sizes are padded to a multiple of 8";

  const ForwardChoice& forward = choice.forward;
  kernel("forward", forward.config, forward.config.queries(), forward.config.keys,
         forward.work.blocks);
  text << (forward.work.claims ? ", which claim items since these differ in length"
                               : ", which take items in turn");
  if (!choice.backward) return text.str();

  const BackwardChoice& backward = *choice.backward;
  kernel("backward", backward.config, backward.config.kQueries, backward.config.keys(),
         backward.work.blocks);
  if (backward.dv_config) text << "; dV has a launch of its own, since the heads are wide";
  if (backward.splits > 1) text << "; queries split " << backward.splits << " ways to fill the GPU";
  if (problem.deterministic) text << "; dQ is summed in a fixed order";
  for (const auto& bias : backward.bias) {
    if (bias) {
      kernel("bias gradient", bias->config, bias->config.queries(), bias->config.keys,
             bias->blocks);
    }
  }
  return text.str();
}

}  // namespace rapt::cuda
