// Configurations and launch parameters of the small kernels on a KV cache, for host and device.
#pragma once

#include "rules/append.hpp"

namespace rapt::cuda {

struct AppendConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/append.cu";
  static constexpr const char* kEntry = "rapt_append";
  static constexpr int kThreads = 256;
  Scalar type = Scalar::bfloat16;
  Scalar cache_type = Scalar::bfloat16;
  u16 width = 1;     ///< As `Append::width`.
  u32 by_token = 0;  ///< As `Append::by_token`.
};

struct AppendParams {
  Append append;
  int blocks = 1;  ///< CTAs for each sequence.
  int* status = nullptr;

  void declare(auto& access) const {
    access.reads(append.k.from, append.v.from, append.q.from, append.k.descale, append.v.descale);
    access.writes(append.k.to, append.v.to, append.q.to);
    const Rotary& rotary = append.rotary;
    access.reads(append.keys, append.queries, append.lengths, append.pages);
    access.reads(rotary.cos, rotary.sin, rotary.starts, rotary.by_token, append.slots);
    access.writes(append.new_lengths, status);
  }
};

struct CheckPagesConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/check_pages.cu";
  static constexpr const char* kEntry = "rapt_check_pages";
  static constexpr int kThreads = 256;
  int unused = 0;  ///< A configuration has at least one word.
};

struct CheckPagesParams {
  BatchLayout batch;
  PageTable pages;
  int* lengths = nullptr;  ///< By sequence.

  void declare(auto& access) const {
    access.reads(batch, pages);
    access.writes(lengths);
  }
};

}  // namespace rapt::cuda
