// Validates `merge`, once for every back end.
#include <rapt/merge.hpp>

#include <string>
#include <vector>

#include <rapt/shapes.hpp>

#include "core/axes.hpp"
#include "core/backend.hpp"

namespace rapt {
namespace {

std::string indexed(const char* list, std::size_t index) {
  return std::string(list) + '[' + std::to_string(index) + ']';
}

/// One call. The constructor checks the inputs, and the first of them sets every shape.
struct MergeCall {
  MergeCall(const MergeInputs& in, const MergeOptions& options) : options(options) {
    if (in.outs.empty() || in.outs.size() != in.lses.size()) {
      bad_value("outs and lses must hold the same number of results, at least one, but hold ",
                in.outs.size(), " and ", in.lses.size());
    }
    shape = in.outs[0].shape;
    const int rank = shape.rank();
    check_extents("outs[0]", shape);
    if (rank < 3 || rank > 5) bad_value("outs[0] has shape ", shape, ", but must have 3 to 5 axes");
    const auto extent = [&](int axis) {
      return -axis > rank ? 1 : axis_size("outs[0]", shape, axis);
    };
    merge.shape = {extent(-5), extent(-4), extent(-3), extent(-2), extent(-1)};
    if (merge.rows() > kMaxRows) {
      bad_value("outs[0] has shape ", shape, ", but may have at most ", kMaxRows, " rows in all");
    }
    heads_first = options.layout == Layout::bhsd && rank > 3;  // Packed rows are always (T, H, D).
    lse_shape = attention_lse_shape(shape, heads_first);
    merge.partials = static_cast<int>(in.outs.size());
    if (!in.residuals.empty() && in.residuals.size() != in.outs.size()) {
      bad_value("residuals holds ", in.residuals.size(),
                " buffers, but needs none or one for each of the ", in.outs.size(),
                " partial results");
    }
    for (std::size_t i = 0; i < in.outs.size(); ++i) {
      partials.push_back({out_of(indexed("outs", i), in.outs[i], Access::read),
                          lse_of(indexed("lses", i), in.lses[i], Access::read)});
      if (in.residuals.empty()) continue;
      partials.back().residual =
          residual_of(indexed("residuals", i), in.residuals[i], in.outs[i], Access::read);
    }
  }

  [[nodiscard]] Strided out_of(std::string_view name, const View& view, Access access) const {
    check_like(name, view, shape, kFloats);
    return strided_of(name, view, {kHead, kRow, kColumn}, access);
  }

  [[nodiscard]] Strided residual_of(std::string_view name, const Buffer& buffer, const View& out,
                                    Access access) const {
    if (buffer.bytes == 0) return {};
    if (out.dtype == DType::float32) bad_value(name, " is given, but its output is float32");
    return strided_of(name, residual_view(name, buffer, shape), {kHead, kRow, kColumn}, access);
  }

  [[nodiscard]] Strided lse_of(std::string_view name, const View& view, Access access) const {
    check_type(name, view, DType::float32);
    Extents terms_shape = lse_shape;
    terms_shape.push_back(kLseTerms);
    if (view.shape != lse_shape && view.shape != terms_shape) {
      bad_value(name, " has shape ", view.shape, ", but must be ", lse_shape,
                " for outputs of shape ", shape, " in layout ", heads_first ? "'bhsd'" : "'bshd'");
    }
    Strided lse = view.shape == lse_shape ? strided_of(name, view, {kHead, kRow}, access)
                                          : strided_of(name, view, {kHead, kRow, kColumn}, access);
    if (!heads_first) std::swap(lse.head, lse.row);
    return lse;
  }

  void run(const Context& context) const {
    check_context(context);
    if (merge.rows() == 0) return;
    if (options.device.kind == Device::Kind::cpu) return cpu::merge(merge, partials, context);
    cuda::merge(merge, partials, options.device.index, context);
  }

  MergeOptions options;
  Extents shape;
  Extents lse_shape;
  bool heads_first = false;
  Merge merge;
  std::vector<MergeTensors> partials;
};

}  // namespace

std::size_t merge_workspace_bytes(std::size_t partials, Device device) {
  return device.kind == Device::Kind::cpu ? 0 : cuda::merge_workspace_bytes(partials);
}

void merge(const MergeInputs& inputs, const MergeOutputs& outputs, const MergeOptions& options,
           const Context& context) {
  MergeCall call(inputs, options);
  call.merge.merged.out = call.out_of("out", outputs.out, Access::write);
  call.merge.merged.lse = call.lse_of("lse", outputs.lse, Access::write);
  call.merge.merged.residual =
      call.residual_of("residual", outputs.residual, outputs.out, Access::write);
  call.run(context);
}

void merge_backward(const MergeInputs& inputs, const MergeGradients& gradients,
                    const MergeOptions& options, const Context& context) {
  MergeCall call(inputs, options);
  const auto& [dout, dlse, douts, dlses] = gradients;
  if (douts.size() != inputs.outs.size() || dlses.size() != inputs.outs.size()) {
    bad_value("douts and dlses hold ", douts.size(), " and ", dlses.size(),
              " tensors, but need one for each of the ", inputs.outs.size(), " partial results");
  }
  call.merge.backward = true;
  call.merge.merged.dout = call.out_of("dout", dout, Access::read);
  if (dlse) call.merge.merged.dlse = call.lse_of("dlse", *dlse, Access::read);
  for (std::size_t i = 0; i < douts.size(); ++i) {
    call.partials[i].dout = call.out_of(indexed("douts", i), douts[i], Access::write);
    call.partials[i].dlse = call.lse_of(indexed("dlses", i), dlses[i], Access::write);
  }
  call.run(context);
}

}  // namespace rapt
