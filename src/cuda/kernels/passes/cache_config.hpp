// Configurations and launch parameters of the small kernels that work on a cache.
// Host and device both include this file.
#pragma once

#include "rules/append.hpp"

namespace rapt::cuda {

struct AppendConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/append.cu";
  static constexpr const char* kEntry = "rapt_append";
  static constexpr int kThreads = 256;
  Scalar type = Scalar::bfloat16;
  Scalar cache_type = Scalar::bfloat16;
  u16 width = 1;
};

struct AppendParams {
  Append append;
  int blocks = 1;  ///< For each sequence.
  int* status = nullptr;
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
};

}  // namespace rapt::cuda
