// Validates a block mask, sizes its buffer and picks a back end.
#include <rapt/block_mask.hpp>

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "core/axes.hpp"
#include "core/backend.hpp"
#include "core/mask_problem.hpp"
#include "core/signature.hpp"

namespace rapt {
namespace {

constexpr int kSide = SparseMask::kSide;
constexpr i64 kUnitBytes = SparseMask::kUnitBytes;
/// Places in the buffer are u32, and the rows are the CTAs of one grid.
constexpr i64 kMostUnits = (i64{1} << 31) - 1;

constexpr std::array kCountNames{"kv_num_blocks", "full_kv_num_blocks"};
constexpr std::array kIndexNames{"kv_indices", "full_kv_indices"};

const std::optional<BlockList>& list_of(const BlockMask& mask, int which) {
  return which == 0 ? mask.blocks : mask.full_blocks;
}

/// Runs code that mask functions share with score functions, and gives its errors the right names.
void as_mask_function(auto run) {
  try {
    run();
  } catch (const Error& error) {
    std::string message = error.what();
    for (std::size_t at = 0; (at = message.find("score_", at)) != std::string::npos;)
      message.replace(at, std::string_view("score").size(), "mask");
    throw Error(error.kind(), message);
  }
}

void check_list(const char* name, const View& view, int rank, const Shape& shape, int blocks) {
  check_type(name, view, kIntegers);
  check_extents(name, view.shape);
  const Extents matrices{i64{shape.outer} * shape.inner, shape.heads};
  if (view.shape.rank() != rank || !broadcasts(leading(view.shape, 2), matrices) ||
      view.shape[2] < blocks) {
    bad_value(name, " has shape ", view.shape, ", but must be (", matrices[0], " or 1, ",
              matrices[1], " or 1, at least ", blocks, rank == 4 ? ", any)" : ")",
              ", with a row for each block of the ", shape.rows, " queries");
  }
}

void describe_lists(const BlockMask& mask, MaskBuilder& builder) {
  if (!mask.blocks && !mask.full_blocks) return;
  const auto [queries, keys] = mask.block_size;
  if (queries < 1 || keys < 1) {
    bad_value("BLOCK_SIZE is (", queries, ", ", keys, "), but both must be at least 1");
  }
  // All sizes that cover a whole side mean the same.
  const auto fit = [](i64 size, int extent) {
    return size < extent ? static_cast<int>(size) : round_up(max(extent, 1), kSide);
  };
  const Shape& shape = builder.shape();
  builder.lists.block_queries = fit(queries, shape.rows);
  builder.lists.block_keys = fit(keys, shape.columns);
  const int blocks = ceil_div(shape.rows, builder.lists.block_queries);
  for (int which = 0; which < 2; ++which) {
    const std::optional<BlockList>& list = list_of(mask, which);
    if (!list) continue;
    check_list(kCountNames.at(which), list->counts, 3, shape, blocks);
    check_list(kIndexNames.at(which), list->indices, 4, shape, blocks);
    builder.lists.lists[which] = {
        .counts = {.present = true},
        .width = axis_size(kIndexNames.at(which), list->indices.shape, 3)};
  }
}

/// The most stretches of `side` keys that the blocks of one row of entries can touch.
int most_listed(const MaskBuilder& builder, int side) {
  const BlockLists& lists = builder.lists;
  const int all = ceil_div(builder.shape().columns, side);
  if (!lists.present()) return all;
  const i64 blocks =
      (i64{lists.lists[0].width} + lists.lists[1].width) * most_touched(kSide, lists.block_queries);
  return static_cast<int>(
      min<i64>(min<i64>(blocks, all) * most_touched(lists.block_keys, side), all));
}

/// Parsing takes as long as the rest of a build does on the host, and callers repeat a function.
void describe_function(const ScoreMod& function, Problem& problem) {
  thread_local std::optional<std::pair<ScoreMod, Problem>> last;
  const auto same_table = [](const std::optional<TableSpec>& a, const std::optional<TableSpec>& b) {
    return a && b ? a->shape == b->shape && a->type == b->type : !a && !b;
  };
  if (last && last->first == function && last->second.device == problem.device &&
      std::ranges::equal(last->second.tables, problem.tables, same_table)) {
    problem = last->second;
    return;
  }
  score::describe_mask(function, problem);
  last = {function, problem};
}

/// From shapes and types alone.
MaskProblem describe(const BlockMask& mask) {
  MaskProblem problem;
  problem.function.device = mask.device;
  MaskBuilder& builder = problem.builder;
  builder.mask.grid.shape = score_shape("mask", mask.shape);
  builder.may_overflow = mask.size_is_a_guess;
  describe_lists(mask, builder);
  if (builder.lists.present()) builder.row_groups = most_listed(builder, MaskBuilder::kGroupKeys);
  if (builder.mask.heap_at() + builder.rows() * builder.row_groups > kMostUnits) {
    bad_value("mask has shape ", mask.shape, ", but a block mask may take at most ",
              kMostUnits * kUnitBytes, " bytes");
  }
  if (mask.function.code.empty()) return problem;

  as_mask_function([&] {
    describe_tables({.score_tensors = mask.tensors}, {}, problem.function);
    describe_function(mask.function, problem.function);
  });
  problem.slots = {problem.function.nodes, problem.result()};
  std::ranges::copy(problem.slots.count, builder.summary_size);
  return problem;
}

BlockMaskSizes sizes_of(const MaskProblem& problem) {
  const MaskBuilder& builder = problem.builder;
  const i64 tiles = problem.has_tiles() ? most_listed(builder, kSide) : 0;
  const auto bytes = [&](i64 units_in_row) {
    return static_cast<std::size_t>(
        min(builder.mask.heap_at() + builder.rows() * units_in_row, kMostUnits) * kUnitBytes);
  };
  const bool on_cpu = problem.function.device.kind == Device::Kind::cpu;
  return {bytes(builder.row_groups),
          bytes(most_listed(builder, MaskBuilder::kGroupKeys) + tiles * SparseMask::kTileUnits),
          on_cpu ? 0 : cuda::block_mask_workspace_bytes(problem)};
}

void read_tensors(const BlockMask& mask, MaskProblem& problem) {
  for (int which = 0; which < 2; ++which) {
    const std::optional<BlockList>& list = list_of(mask, which);
    if (!list) continue;
    BlockLists::List& to = problem.builder.lists.lists[which];
    to.counts = strided_of(kCountNames.at(which), list->counts, {kHead, kRow}, Access::read);
    to.indices =
        strided_of(kIndexNames.at(which), list->indices, {kHead, kRow, kColumn}, Access::read);
  }
  if (!problem.has_function()) return;
  problem.operands.scalars = problem.function.score;
  as_mask_function(
      [&] { read_tables({.score_tensors = mask.tensors}, problem.function, problem.operands); });
}

/// Returns false if the tensor is so thinly spread that hashing it could take longer than a build.
bool add_tensor(const View& view, Fingerprint& fingerprint) {
  constexpr i64 kAlwaysQuick = i64{1} << 24;
  constexpr i64 kMostSpread = 8;
  const Extents strides = checked_strides("a tensor of the mask", view, Access::read);
  const auto element_bytes = static_cast<i64>(size_of(view.dtype));
  i64 lowest = 0;
  i64 bytes = element_bytes;
  i64 own_bytes = element_bytes;
  fingerprint.add_setting(static_cast<u64>(view.dtype));
  for (int axis = 0; axis < strides.rank(); ++axis) {
    fingerprint.add_setting(view.shape[axis]);
    fingerprint.add_setting(strides[axis]);
    if (view.shape[axis] == 0) return true;
    const i64 reach = (view.shape[axis] - 1) * strides[axis] * element_bytes;
    lowest += min<i64>(reach, 0);
    bytes += std::abs(reach);
    if (reach != 0) own_bytes *= view.shape[axis];
  }
  fingerprint.add_span(static_cast<const u8*>(view.data) + lowest, bytes);
  return bytes <= kAlwaysQuick || bytes / kMostSpread <= own_bytes;
}

void describe_reuse(const BlockMask& mask, Buffer buffer, MaskProblem& problem) {
  MaskBuilder& builder = problem.builder;
  if (mask.previous.data != nullptr) {
    if (!mask.reusable) bad_value("previous is set, but needs reusable to be true");
    if (mask.previous.data == buffer.data) bad_value("previous must be another buffer than buffer");
    check_buffer("previous", mask.previous, builder.mask.faults_at() * kUnitBytes);
  }
  if (!mask.reusable) return;

  Fingerprint& fingerprint = problem.fingerprint;
  const Shape& shape = builder.shape();
  for (const int size : {shape.outer, shape.inner, shape.heads, shape.rows, shape.columns,
                         builder.lists.block_queries, builder.lists.block_keys}) {
    fingerprint.add_setting(size);
  }
  fingerprint.add_setting(std::bit_cast<u64>(problem.function.program.id));
  for (const u32 word : problem.operands.scalars.words) fingerprint.add_setting(word);
  bool is_quick = true;
  for (int which = 0; which < 2; ++which) {
    const std::optional<BlockList>& list = list_of(mask, which);
    fingerprint.add_setting(list.has_value());
    if (!list) continue;
    is_quick &= add_tensor(list->counts, fingerprint);
    is_quick &= add_tensor(list->indices, fingerprint);
  }
  for (const std::optional<View>& view : mask.tensors) {
    if (view && problem.has_function()) is_quick &= add_tensor(*view, fingerprint);
  }
  builder.has_fingerprint = is_quick;
  if (is_quick) builder.previous.grid.data = mask.previous.data;
}

}  // namespace

BlockMaskSizes block_mask_sizes(const BlockMask& mask) { return sizes_of(describe(mask)); }

PackedMask build_block_mask(const BlockMask& mask, Buffer buffer, const Context& context) {
  MaskProblem problem = describe(mask);
  read_tensors(mask, problem);
  const BlockMaskSizes sizes = sizes_of(problem);
  check_buffer("buffer", buffer, sizes.least);
  SparseMask& built = problem.builder.mask;
  built.grid.data = buffer.data;
  problem.builder.heap_units = min<u64>(buffer.bytes / kUnitBytes, kMostUnits) - built.heap_at();
  describe_reuse(mask, buffer, problem);
  check_context(context);
  if (mask.device.kind == Device::Kind::cpu) {
    cpu::build_block_mask(problem, context);
  } else {
    cuda::build_block_mask(problem, context);
  }
  const bool by_lists = problem.builder.lists.present() && !problem.has_function();
  return {buffer, mask.shape, by_lists ? mask.block_size : BlockSize{}};
}

std::size_t block_mask_bytes(const Extents& shape, std::uint64_t first_word) {
  const SparseMask mask{{.shape = score_shape("mask", shape)}};
  if (first_word > kMostUnits || mask.heap_at() + static_cast<i64>(first_word) > kMostUnits) {
    bad_value("mask of shape ", shape, " has too many partly visible tiles: a block mask may take ",
              "at most ", kMostUnits * kUnitBytes, " bytes");
  }
  return (mask.heap_at() + first_word) * kUnitBytes;
}

}  // namespace rapt
