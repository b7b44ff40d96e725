// Validates `cross_entropy`, once for every back end.
#include <rapt/cross_entropy.hpp>

#include <cmath>

#include "core/cross_entropy_backend.hpp"
#include "core/row_tensor.hpp"

namespace rapt {
namespace {

/// Checks shapes and types, and returns the number of rows.
i64 rows_of(const CrossEntropyInputs& in) {
  const Extents& shape = in.logits.shape;
  check_extents("logits", shape);
  check_type("logits", in.logits, kFloats);
  if (shape.rank() == 0 || shape[-1] > kMaxRowWidth) {
    bad_value("logits has shape ", shape, ", but needs an axis of at most ", kMaxRowWidth,
              " classes");
  }
  check_like("target", in.target, leading_axes(shape, 1), kIntegers);
  if (in.weight) check_like("weight", *in.weight, {shape[-1]}, kFloats);
  return element_count(in.target.shape);
}

/// The saved buffer holds the divisor in the place of one row, and then the rows.
std::size_t saved_bytes(i64 rows) { return (rows + 1) * sizeof(SavedLoss); }

void use_saved(const Buffer& saved, LossCall& call) {
  check_buffer("saved", saved, saved_bytes(call.rows));
  call.rule.divisor = static_cast<float*>(saved.data);
  call.rule.saved = static_cast<SavedLoss*>(saved.data) + 1;
}

void read_options(const CrossEntropyOptions& options, LossRule& rule) {
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    bad_value("label_smoothing is ", options.label_smoothing, ", but must be from 0 to 1");
  }
  rule.smoothing = static_cast<float>(options.label_smoothing);
  rule.spread = static_cast<float>(options.label_smoothing / max(rule.classes, 1));
  if (const std::optional<double>& softcap = options.softcap) {
    if (!(*softcap >= 1e-30 && *softcap <= 1e30)) {
      bad_value("softcap is ", *softcap, ", but must be from 1e-30 to 1e30");
    }
    rule.softcap = static_cast<float>(*softcap);
    rule.inverse_softcap = static_cast<float>(1 / *softcap);
  }
  rule.z_loss = non_negative("z_loss", options.z_loss);
  rule.ignore_index = options.ignore_index;
  rule.reduces = options.reduction != Reduction::none;
  rule.averages = options.reduction == Reduction::mean;
}

/// `loss` is the loss or its gradient.
LossCall call_of(const CrossEntropyInputs& in, const CrossEntropyOptions& options, const char* name,
                 const View& loss, Access access) {
  LossCall call{.device = options.device, .rows = rows_of(in)};
  const Extents& rows = in.target.shape;
  LossRule& rule = call.rule;
  rule.classes = static_cast<int>(in.logits.shape[-1]);
  read_options(options, rule);
  call.logits = row_tensor("logits", in.logits, Access::read, rows);
  rule.target = row_tensor("target", in.target, Access::read, rows, 0);
  if (in.weight) rule.weight = row_tensor("weight", *in.weight, Access::read, {});
  check_like(name, loss, rule.reduces ? Extents{} : rows, DType::float32);
  rule.loss = row_tensor(name, loss, access, rows, 0);
  return call;
}

void run(const LossCall& call, const Context& context) {
  check_context(context);
  if (call.device.kind == Device::Kind::cpu) return cpu::cross_entropy(call, context);
  cuda::cross_entropy(call, context);
}

}  // namespace

std::size_t cross_entropy_saved_bytes(const CrossEntropyInputs& inputs) {
  return saved_bytes(rows_of(inputs));
}

std::size_t cross_entropy_workspace_bytes(const CrossEntropyInputs& inputs,
                                          const CrossEntropyOptions& options) {
  const i64 rows = rows_of(inputs);
  if (options.device.kind == Device::Kind::cpu || options.reduction == Reduction::none) return 0;
  return cuda::cross_entropy_workspace_bytes(rows);
}

void cross_entropy(const CrossEntropyInputs& inputs, const CrossEntropyOutputs& outputs,
                   const CrossEntropyOptions& options, const Context& context) {
  LossCall call = call_of(inputs, options, "loss", outputs.loss, Access::write);
  if (outputs.saved.data != nullptr) use_saved(outputs.saved, call);
  run(call, context);
}

void cross_entropy_backward(const CrossEntropyInputs& inputs, const Buffer& saved,
                            const CrossEntropyGradients& gradients,
                            const CrossEntropyOptions& options, const Context& context) {
  LossCall call = call_of(inputs, options, "dloss", gradients.dloss, Access::read);
  call.backward = true;
  use_saved(saved, call);
  check_like("dlogits", gradients.dlogits, inputs.logits.shape, inputs.logits.dtype);
  call.dlogits = row_tensor("dlogits", gradients.dlogits, Access::write, inputs.target.shape);
  run(call, context);
}

}  // namespace rapt
