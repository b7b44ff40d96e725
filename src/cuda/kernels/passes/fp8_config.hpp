// The auxiliary kernels of hopper/forward/fp8_fallback.hpp, for host and device.
#pragma once

#include "cuda/kernels/params.hpp"

namespace rapt::cuda {

/// How warps divide the rows of q, k and v: see head_parts.cuh.
struct HeadParts {
  static constexpr int kWarps = 32;  ///< In a CTA.

  Schedule schedule;  ///< Of tiles of queries, for each query head.
  int tile_rows = 0;
  int parts = 1;  ///< Warps that share a work tile.
  int group = 1;

  void declare(auto& access) const { access.reads(schedule.table, schedule.table_size); }
};

struct RowNormsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/row_norms.cu";
  static constexpr const char* kEntry = "rapt_row_norms";
  static constexpr int kThreads = 32 * HeadParts::kWarps;
  int vectors = 0;  ///< Of 16 bytes, in a row.
  int paged = 0;
};

struct RowNormsParams {
  HeadParts parts;
  Strided q;
  Strided k;
  PageTable pages;
  Strided descale[2];
  float scale = 1;
  RowNorms* norms = nullptr;    ///< Zeros at first.
  int* any_exceeded = nullptr;  ///< Likewise.

  void declare(auto& access) const {
    parts.declare(access);
    access.reads(q, k, pages, descale);
    access.shares(norms, any_exceeded);
    access.admits_overlap(true);
  }
};

struct WidenHeadsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/widen_heads.cu";
  static constexpr const char* kEntry = "rapt_widen_heads";
  static constexpr int kThreads = 32 * HeadParts::kWarps;
  int head_dim = 0;   ///< Padded.
  int value_dim = 0;  ///< Likewise. 0 if only the queries are widened.
};

struct WidenHeadsParams {
  Guard guard;
  HeadParts parts;
  const RowNorms* norms = nullptr;
  Strided narrow[3];  ///< q, k and v. Their rows are aligned, and padded with zeros.
  Strided wide[3] = {};

  void declare(auto& access) const {
    parts.declare(access);
    access.reads(guard.word, norms, narrow);
    access.writes(wide);
  }
};

}  // namespace rapt::cuda
