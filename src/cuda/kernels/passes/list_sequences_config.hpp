// The configuration and the parameters of list_sequences.cu, for host and device.
#pragma once

#include "rules/sequence.hpp"

namespace rapt::cuda {

struct ListSequencesConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/list_sequences.cu";
  static constexpr const char* kEntry = "rapt_list_sequences";
  static constexpr int kThreads = 256;
  int unused = 0;
};

struct ListSequencesParams {
  BatchLayout batch;
  Sequence* sequences = nullptr;
  int* status = nullptr;

  void declare(auto& access) const {
    access.reads(batch);
    access.writes(sequences);
    access.shares(status);
  }
};

}  // namespace rapt::cuda
