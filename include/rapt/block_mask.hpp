// Block-sparse masks, whose time and memory follow the scores that they leave visible.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <rapt/attention.hpp>

namespace rapt {

/// For each block of queries, the blocks of keys that it sees, in any order. Both tensors are int32
/// or int64, on the mask's device. B and H may be 1, and B counts through both batch axes.
struct BlockList {
  View counts{};   ///< (B, H, query blocks): how many of each row's indices are in use.
  View indices{};  ///< (B, H, query blocks, n).
};

/// What a block mask shows: the scores in `full_blocks`, and those in `blocks` for which `function`
/// is not 0. Without any list, every block is in `blocks`.
struct BlockMask {
  Device device{};
  Extents shape{};  ///< (..., H, Sq, Sk). The batch and head axes may be 1, to share the mask.
  BlockSize block_size{128, 128};  ///< Of the lists.
  std::optional<BlockList> blocks{};
  std::optional<BlockList> full_blocks{};
  /// Of `mod::sequence`, `head`, `query` and `key`. Empty for one that is always 1.
  ScoreMod function{};
  std::array<std::optional<View>, kMaxScoreTensors> tensors{};  ///< Those that it loads from.
  /// A buffer that is too small is no error, since the caller will check `block_mask_bytes`.
  bool size_is_a_guess = false;
  /// Stores a hash of all the above, the tensors' values included, so the result can be `previous`.
  bool reusable = false;
  /// For a reusable mask: the buffer of any earlier build, on this stream or known to have ended.
  /// If the device finds the same hash there, and no fault, it copies that in place of building.
  Buffer previous{};
};

struct BlockMaskSizes {
  std::size_t least = 0;  ///< `build_block_mask` refuses a smaller buffer.
  std::size_t most = 0;   ///< Enough, whatever the tensors hold.
  std::size_t workspace = 0;
};

/// In bytes. It reads only shapes and types, and the data may be null.
RAPT_API BlockMaskSizes block_mask_sizes(const BlockMask& mask);

/// Builds the form that the kernels read, once for any number of calls. It does not synchronise.
///
/// If an index is out of range, or the buffer is too small, it does as attention does for bad
/// lengths: see <rapt/status.hpp>. Attention's results for the affected heads are then NaN.
RAPT_API PackedMask build_block_mask(const BlockMask& mask, Buffer buffer,
                                     const Context& context = {});

/// The size of buffer that a mask needs, given the first 8 bytes of any that it was built in.
RAPT_API std::size_t block_mask_bytes(const Extents& shape, std::uint64_t first_word);

}  // namespace rapt
