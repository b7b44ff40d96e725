// A choice of kernels, in words.

#include <sstream>

#include "cuda/plan/attention.hpp"
#include "cuda/plan/grid.hpp"
#include "cuda/plan/hopper.hpp"

namespace rapt::cuda {
namespace {

void describe_family(std::ostream& text, const AttentionChoice& choice,
                     const DeviceLimits& limits) {
  if (!std::holds_alternative<portable::ForwardConfig>(choice.usual.forward.kernel)) {
    text << "Hopper kernels (wgmma, TMA), since the GPU has compute capability 9.0";
    if (choice.usual.planes > 1) text << "; the rest of float32 is on the portable ones";
    return;
  }
  text << "portable kernels (mma.sync, cp.async), since ";
  if (limits.portable_only) {
    text << "RAPT_CUDA_BACKEND asks for them";
  } else if (!hopper::runs_on(limits)) {
    text << "the GPU has compute capability " << limits.compute_capability() << " and "
         << limits.shared_bytes / 1024 << " KB of shared memory";
  } else if (const auto& config = std::get<portable::ForwardConfig>(choice.usual.forward.kernel);
             config.paged || config.fp8_kv) {
    text << "only they take this cache, or these options in fp8";
  } else {
    text << (choice.usual.planes > 1 ? "the inputs are float32" : "a head size is over 512");
  }
}

}  // namespace

std::string describe(const AttentionChoice& choice, const Problem& problem,
                     const DeviceLimits& limits) {
  std::ostringstream text;
  if (choice.decode) describe_decode(text, *choice.decode);
  if (!choice.only_decodes()) describe_family(text << (choice.decode ? "\n" : ""), choice, limits);
  if (choice.usual.planes > 1) {
    text << "\nfloat32: "
         << (choice.wide_range ? "three float16 products, or six bfloat16 ones if the range is wide"
                               : "six bfloat16 products, whatever the range");
  }
  if (problem.ragged()) text << "\nlengths: read on the device";
  if (choice.runs_usual_forward() && choice.usual.forward.work.table_entries > 0)
    text << ", longest sequences first";
  if (choice.packs_mask) text << "\nmask: packed on each call; pack_mask does it once";
  if (choice.copies) text << "\ncopies: rows are padded to a multiple of 8 elements";

  describe_short(text, choice.few_keys);
  if (choice.runs_usual_forward()) {
    const ForwardChoice& forward = choice.usual.forward;
    describe_kernel(text, "forward", forward.kernel, forward.work.blocks);
    if (forward.work.claims) text << "; blocks claim items";
    if (const Tail& tail = forward.tail; tail.split()) {
      text << "; the keys of " << tail.items << " item(s) split " << tail.parts
           << " ways to fill the GPU";
    } else if (tail.sorted()) {
      text << "; the last " << tail.items << " longest first";
    }
    if (forward.column_blocks > 1) text << "; " << forward.column_blocks << " blocks of columns";
    if (const auto& other = choice.usual.forward_with_lse) {
      describe_kernel(text, "forward with an LSE", other->kernel, other->work.blocks);
      text << "; on the slower portable kernel, since fp8 products round their sums";
    }
  }
  if (choice.usual.backward) describe_backward(text, *choice.usual.backward, problem);
  return text.str();
}

}  // namespace rapt::cuda
