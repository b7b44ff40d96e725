// The launch parameters of the rotary kernels. Their configuration is a `RowsConfig`.
#pragma once

#include "cuda/kernels/rows/config.hpp"
#include "rules/rotary.hpp"

namespace rapt::cuda {

struct RotaryParams {
  RowsParams rows;
  RotaryTables tables;
  int* status = nullptr;

  void declare(auto& access) const {
    rows.declare(access);
    access.reads(tables.cos.data, tables.sin.data, tables.positions.data);
    access.writes(status);
  }
};

}  // namespace rapt::cuda
