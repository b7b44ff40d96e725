// What every plan of attention must satisfy, on GPUs that need not be present.
#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cases.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/families/hopper/backward/plan.hpp"
#include "cuda/families/hopper/forward/plan.hpp"
#include "cuda/runtime/compiler.hpp"

namespace rapt::cuda {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr int kWidestHead = 1024;
constexpr std::array kOptionSets{
    "", "q=49 batch=64", "causal packed dropout", "fp32_bias dbias",
    "window dropout mask shared_bias key_bias dbias dbias2 alibi softcap sinks deterministic"};

/// The known cards, two that stand in for others, and an unknown later architecture.
std::map<std::string, DeviceLimits> all_limits() {
  auto limits = cards();
  const DeviceLimits hopper = limits.at("sm_90a");
  (limits["sm_90a, portable"] = hopper).portable_only = true;
  (limits["sm_90a, capped"] = hopper).shared_bytes = 99 * 1024;
  (limits["sm_150"] = hopper).architecture = 150;
  return limits;
}

/// Each kernel's file and configuration, which decide its code.
std::vector<std::string> kernel_codes(const std::string& line, const DeviceLimits& limits) {
  std::vector<std::string> codes;
  for (const OwnedSpec& kernel : kernels_of(line, limits)) {
    const std::string source = kernel.spec().source;
    if (source.ends_with("index_sequences.cu")) continue;  // It only orders the work.
    const auto config = kernel.spec().config;
    codes.push_back(source + testing::PrintToString(std::vector(config.begin(), config.end())));
  }
  return codes;
}

void expect_fit(const Problem& problem, const DeviceLimits& limits) {
  SCOPED_TRACE(testing::Message() << "d=" << problem.head_dim << " dv=" << problem.value_dim);
  const DryRuns runs(problem, plan_schemes(problem, limits));
  const bool has_wgmma = limits.architecture == 90 && !limits.portable_only;
  for (const KernelSpec& spec : runs.kernels()) {
    ASSERT_LE(spec.shared_bytes, limits.shared_bytes) << spec.entry;
    ASSERT_LE(spec.threads, 1024) << spec.entry;
    const std::string_view entry = spec.entry;
    ASSERT_TRUE(has_wgmma ||
                !(entry.starts_with("rapt_hopper") || entry.starts_with("rapt_short")));
  }
}

void expect_fit_at_every_head_size(Problem problem, const DeviceLimits& limits) {
  for (problem.head_dim = 1; problem.head_dim <= kWidestHead; ++problem.head_dim) {
    const int scattered = problem.head_dim * 389 % kWidestHead + 1;
    for (const int value_dim : {problem.head_dim, scattered, scattered % 256 + 1}) {
      problem.value_dim = value_dim;
      ASSERT_NO_FATAL_FAILURE(expect_fit(problem, limits));
    }
  }
}

TEST(AttentionPlan, FitsEveryCardAtEveryHeadSize) {
  for (const auto& [card, limits] : all_limits()) {
    for (const std::string type : {"bf16 ", "fp16 ", "fp32 "}) {
      for (const char* options : kOptionSets) {
        SCOPED_TRACE(testing::Message() << card << ": " << type << options);
        expect_fit_at_every_head_size(attention_problem(type + options), limits);
      }
    }
  }
}

TEST(AttentionPlan, TilesABiasWithoutTma) {
  for (const char* card : {"sm_80", "sm_86"}) {
    // Only a tiled bias needs a copy whose rows are aligned.
    EXPECT_THAT(explain("d=64 q=1001 bias", cards().at(card)), HasSubstr("rapt_copy")) << card;
  }
}

TEST(AttentionPlan, NamesTheLimitWhenNothingFits) {
  for (auto [card, limits] : all_limits()) {
    limits.shared_bytes = 1024;
    for (const char* line : {"d=8", "d=512", "d=1024 inference", "fp32 d=64"}) {
      const auto plan = [line, tiny = limits] { plan_schemes(attention_problem(line), tiny); };
      EXPECT_THAT(plan, testing::ThrowsMessage<Error>(
                            HasSubstr("shared memory for each block, and the GPU has 1024")))
          << card << ": " << line;
    }
  }
}

TEST(AttentionPlan, KeepsItsKernelsWhateverTheBatchWhenDeterministic) {
  for (const auto& [card, limits] : all_limits()) {
    for (const char* head : {"d=32", "d=64", "d=128", "d=256", "d=512", "d=1024", "fp32 d=64"}) {
      for (const char* options : {"seqlens", "causal packed dropout", "seqlens mask kv_heads=1"}) {
        const std::string line = std::string(head) + " deterministic " + options;
        for (const char* sizes : {" batch=1 q=1", " batch=64 q=48", " batch=1 q=8192 k=64",
                                  " batch=500 q=304", " batch=2 q=1 k=65536"}) {
          EXPECT_EQ(kernel_codes(line + sizes, limits), kernel_codes(line, limits))
              << card << ": " << line << sizes;
        }
      }
    }
  }
}

TEST(AttentionPlan, GivesListsOneKernelWithOrWithoutLengthsWhenDeterministic) {
  const DeviceLimits limits = cards().at("sm_90a");
  const std::string line = "deterministic inference chosen=16 index_block=64 heads=64 kv_heads=4";
  EXPECT_EQ(kernel_codes(line + " seqlens", limits), kernel_codes(line, limits));
}

TEST(AttentionPlan, SplitsBackwardOnlyToFillTheGpu) {
  const auto splits = HasSubstr("queries split");
  for (const auto& [card, limits] : all_limits()) {
    SCOPED_TRACE(card);
    EXPECT_THAT(explain("batch=1 kv_heads=1 q=1024", limits), splits);
    EXPECT_THAT(explain("batch=1 kv_heads=4 q=1024 deterministic", limits), Not(splits));
    EXPECT_THAT(explain("batch=64", limits), Not(splits));
  }
}

TEST(AttentionPlan, SplitsDeterministicBackwardByItsHeadsAlone) {
  const DeviceLimits limits = cards().at("sm_90a");
  const std::string heads = "deterministic heads=32 kv_heads=1 ";
  for (const char* sizes : {"batch=1 q=8192 causal", "batch=64 q=100", "batch=3 q=500 packed"}) {
    EXPECT_THAT(explain(heads + sizes, limits), HasSubstr("queries split 4 ways")) << sizes;
  }
  EXPECT_THAT(explain(heads + "block_mask", limits), Not(HasSubstr("queries split")));
}

hopper::ForwardPass hopper_forward(const std::string& line) {
  const Problem problem = attention_problem(line);
  const DeviceLimits limits = cards().at("sm_90a");
  return {hopper::forward_config(problem, limits, true).value(), {problem, limits}};
}

TEST(AttentionPlan, EndsACausalProblemWithAWorkTileForEveryCta) {
  const DeviceLimits limits = cards().at("sm_90a");
  for (const char* line : {"causal batch=4 kv_heads=2 q=4096", "causal d=256 batch=5 q=4096"}) {
    const Problem problem = attention_problem(line);
    const auto config = hopper::backward_config(problem, limits);
    const BackwardWork backward = plan_backward_work(problem, limits, config.scores, config.keys(),
                                                     1, grid_of(config, limits));
    for (const TiledWork& work : {hopper_forward(line).work, backward.work}) {
      const Schedule& schedule = work.schedule;
      const int last_heads = schedule.heads * schedule.sequences - schedule.last_group;
      EXPECT_GE(i64{last_heads} * schedule.tiles, work.blocks) << line;
      EXPECT_EQ(schedule.last_group % schedule.together, 0) << line;
    }
  }
}

TEST(AttentionPlan, GivesEveryCtaWorkWhenQueriesAreFew) {
  for (const std::string heads : {"heads=1", "heads=4", "heads=20 kv_heads=5"}) {
    for (const char* sizes : {" q=57 d=40", " q=500 d=256 causal", " q=300 mask dropout"}) {
      const std::string line = "batch=3 k=30000 " + heads + sizes;
      const auto forward = hopper_forward(line);
      EXPECT_GE(forward.work.blocks, 64) << line;
      EXPECT_LE(forward.splits.last_wave.work_tiles * forward.splits.last_wave.splits, 3 * 132)
          << line;
      EXPECT_FALSE(hopper_forward(line + " deterministic").splits.last_wave.split()) << line;
    }
  }
}

TEST(AttentionPlan, LetsTheDeviceSplitOnlyWhereKeysMayFarOutnumberQueries) {
  for (const char* line : {"inference batch=8 q=32 k=16384 seqlens", "q=100 k=9000 packed",
                           "inference batch=64 q=2 k=65536 packed page=16 fp8_cache"}) {
    EXPECT_TRUE(hopper_forward(line).kernel.splits_varlen) << line;
  }
  for (const char* line :
       {"q=32 k=16384 seqlens deterministic", "q=8192 packed", "q=32 k=2048 seqlens",
        "q=32 k=16384 seqlens causal window", "batch=99 q=20 k=100 packed",
        "inference batch=2 heads=32 q=2048 k=16384 page=16"}) {
    EXPECT_FALSE(hopper_forward(line).kernel.splits_varlen) << line;
  }
}

TEST(AttentionPlan, HasRoomForTheSplitsOfAnyVarlenBatch) {
  constexpr int kBlocks = 132;
  std::mt19937 random(0);
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (1U << random() % bits));
  };
  for (int batch = 0; batch < 20000; ++batch) {
    std::vector<std::pair<int, int>> sequences(up_to(6));
    VarlenLoad load;
    for (auto& [tiles, keys] : sequences) {
      tiles = up_to(7);
      keys = up_to(21);
      load = {load.total + static_cast<float>(tiles * keys), max(load.longest, keys)};
    }
    for (int most = 2; most <= SplitCosts::kMostSplits; ++most) {
      if (load.time(most, kBlocks) == kInfinity) continue;
      int results = 0;
      for (const auto& [tiles, keys] : sequences) {
        const int splits = load.splits_of(keys, most);
        ASSERT_LE(splits, most);
        results += splits > 1 ? tiles * splits : 0;
      }
      ASSERT_LE(results, VarlenLoad::most_results(kBlocks));
    }
  }
}

TEST(AttentionPlan, SplitsAVarlenBatchOnlyIfSmsWouldIdle) {
  const auto gains = [](int tiles, int keys, int splits) {
    const VarlenLoad load{static_cast<float>(tiles * keys), keys};
    return load.time(splits, 132) < load.time(1, 132);
  };
  EXPECT_TRUE(gains(16, 65536, 8));
  for (int splits = 2; splits <= SplitCosts::kMostSplits; ++splits) {
    EXPECT_FALSE(gains(128, 65536, splits));
    EXPECT_FALSE(gains(16, 1000, splits));
  }
}

TEST(AttentionPlan, DoesNotSizeTheTilesOfLongSequencesByTheShortOnes) {
  const std::string text = explain("packed batch=2000 q=16 d=64 causal", cards().at("sm_90a"));
  EXPECT_THAT(text, HasSubstr("\nforward: tiles of 128 queries x 128 keys"));
  EXPECT_THAT(text, HasSubstr("\nbackward: tiles of 64 queries x 128 keys"));
}

TEST(AttentionPlan, RedoesFp8HeadsInHoppersKernel) {
  EXPECT_THAT(explain("inference fp8 causal", cards().at("sm_90a")),
              HasSubstr("(overlaps), rapt_widen_heads, rapt_hopper_forward"));
}

TEST(AttentionPlan, WidensFp8ThatItsGemmsCannotTake) {
  const DeviceLimits limits = cards().at("sm_90a");
  EXPECT_THAT(explain("inference fp8 causal", limits),
              testing::EndsWith("rapt_widen_fp8, rapt_index_sequences, rapt_hopper_forward"));
  for (const char* line : {"dropout", "page=5 k=5000", "max_scores", "score_mod"}) {
    EXPECT_THAT(explain(std::string("inference fp8 ") + line, limits), Not(HasSubstr("portable")))
        << line;
  }
}

TEST(AttentionPlan, SortsOnlyDynamicallyScheduledWorkTiles) {
  for (int batch = 1; batch < 40; ++batch) {
    const auto forward = hopper_forward("d=64 q=1000 key_mask batch=" + std::to_string(batch));
    if (!forward.splits.last_wave.sorted()) continue;
    EXPECT_GE(forward.splits.last_wave.first, forward.work.blocks) << batch;
    EXPECT_LE(forward.splits.last_wave.work_tiles, SortLastWaveConfig::kMostSampled) << batch;
  }
  EXPECT_TRUE(hopper_forward("d=64 q=1000 key_mask batch=40").splits.last_wave.sorted());
}

TEST(AttentionPlan, TakesOneLaunchForASmallVarlenBatch) {
  const DeviceLimits limits = cards().at("sm_90a");
  EXPECT_EQ(kernels_of("packed batch=32 heads=2 q=100 inference", limits).size(), 1);
  EXPECT_EQ(kernels_of("packed batch=33 heads=2 q=100 inference", limits).size(), 2);
}

TEST(AttentionPlan, ListsTheIndexKernelWhenOnlyBackwardNeedsIt) {
  const std::string text = explain("d=256 batch=55 q=47 mask alibi key_bias", cards().at("sm_90a"));
  EXPECT_THAT(text, HasSubstr("launches of forward: rapt_pack_mask, rapt_short_forward\n"));
  EXPECT_THAT(text, HasSubstr("rapt_index_sequences"));
}

TEST(AttentionPlan, GivesTheCompilerOnlyNumbersAndAFileOfItsOwn) {
  const std::span<const SourceFile> sources = embedded_sources();
  for (const std::string& line : covering_set()) {
    for (const OwnedSpec& kernel : kernels_of(line, cards().at("sm_90a"))) {
      const std::string_view source = kernel.spec().source;
      EXPECT_NE(std::ranges::find(sources, source, &SourceFile::path), sources.end()) << source;
      EXPECT_THAT(
          translation_unit(kernel.spec()),
          testing::MatchesRegex(
              "struct RaptConfigWords [^\n]*\n#define [^{]*[{][{]"
              "([0-9]+U,)+[}][}][)][)]\n"
              "#define RAPT_SCORE_NODES[(]F[)]( F[(][0-9,]+[)])*\n#include \"[a-z0-9_/.]+\"\n"));
    }
  }
}

TEST(AttentionPlan, SaysWhyItChoseItsKernels) {
  const auto explained = [](const char* line, const char* card) {
    return explain(line, all_limits().at(card));
  };
  EXPECT_THAT(explained("d=512", "sm_90a"), HasSubstr("Hopper kernels"));
  EXPECT_THAT(explained("d=520", "sm_90a"), HasSubstr("a head size is over 512"));
  EXPECT_THAT(explained("fp32", "sm_90a"), HasSubstr("the rest of float32 is on the portable"));
  EXPECT_THAT(explained("fp32 deterministic", "sm_90a"), HasSubstr("the inputs are float32"));
  EXPECT_THAT(explained("", "sm_90a, portable"), HasSubstr("RAPT_CUDA_BACKEND"));
  EXPECT_THAT(explained("", "sm_86"), HasSubstr("compute capability 8.6 and 99 KB"));
}

}  // namespace
}  // namespace rapt::cuda
