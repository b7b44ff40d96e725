// The buffers that one launch touches, and how.
//
// The parameters of every kernel have a member `declare(access)`, without which they cannot be
// launched. A test finds each address in the parameters of random calls, and fails if one is not
// declared.
#pragma once

#include <array>
#include <span>

#include "cuda/kernels/params.hpp"
#include "cuda/launch/workspace.hpp"

namespace rapt::cuda {

class Access {
 public:
  enum class Mode : u8 {
    read,
    write,  ///< And perhaps read.
    /// Written in cooperation with other launches that share it: each writes elements of its own,
    /// or one publishes elements with a release and the other acquires them.
    shared,
    after_wait,  ///< Touched only after `wait_for_previous_kernel`, even by a concurrent kernel.
    ignored,     ///< In the parameters, but never touched.
  };

  struct Use {
    const void* address;  ///< Of a caller's tensor, or the start of a buffer of the workspace.
    Mode mode;
  };

  Access(const auto& params, const Workspace& workspace) : workspace_(workspace) {
    params.declare(*this);
  }

  // Each takes pointers, tensors, and the structs and arrays of them that `add` knows.
  void reads(const auto&... buffers) { (add(Mode::read, buffers), ...); }
  void writes(const auto&... buffers) { (add(Mode::write, buffers), ...); }
  void shares(const auto&... buffers) { (add(Mode::shared, buffers), ...); }
  void after_wait(const auto&... buffers) { (add(Mode::after_wait, buffers), ...); }
  void ignores(const auto&... buffers) { (add(Mode::ignored, buffers), ...); }

  /// Says that the next launch may run concurrently with this one. The kernel must then let it
  /// start only after it has waited for its own predecessor, unless it is concurrent itself, and
  /// after it has published all that it shares but does not guard with flags.
  void admits_overlap(bool admits) { admits_overlap_ = admits; }

  [[nodiscard]] bool admits_overlap() const { return admits_overlap_; }
  [[nodiscard]] std::span<const Use> uses() const { return {uses_.data(), count_}; }

 private:
  void add(Mode mode, const void* address) {
    if (address != nullptr) uses_.at(count_++) = {workspace_.buffer_of(address), mode};
  }
  void add_all(Mode mode, const auto&... buffers) { (add(mode, buffers), ...); }
  template <std::size_t kCount>
  void add(Mode mode, const Strided (&tensors)[kCount]) {
    for (const Strided& tensor : tensors) add(mode, tensor);
  }
  void add(Mode mode, const Strided& tensor) { add(mode, tensor.data); }
  void add(Mode mode, const Source& source) { add_all(mode, source.layout, source.row_scales); }
  void add(Mode mode, const PageTable& pages) { add(mode, pages.table); }
  void add(Mode mode, const SideLayout& side) { add_all(mode, side.offsets, side.used); }
  void add(Mode mode, const BatchLayout& batch) {
    add_all(mode, batch.q, batch.k, batch.q_offsets);
  }
  void add(Mode mode, const RowResults& results) {
    add_all(mode, results.out, results.lse, results.stats, results.residual);
  }

  const Workspace& workspace_;
  std::array<Use, 56> uses_;
  std::size_t count_ = 0;
  bool admits_overlap_ = false;
};

}  // namespace rapt::cuda
