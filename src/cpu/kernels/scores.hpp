// The score rules, applied to a tile of q . k with a row for each key and a lane for each query.
// Each option is one pass over the tile, which is in the first-level cache, or no pass when off.
#pragma once

#include <atomic>

#include "cpu/kernels/block_rows.hpp"
#include "cpu/kernels/score_program.hpp"
#include "cpu/kernels/tile_gemms.hpp"
#include "cpu/kernels/tile_mask.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Replaces each vector of a tile with `function(vector, key, lane)`.
template <class Function>
[[gnu::always_inline]] inline void update(Matrix tile, int keys, int lanes, Function function) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    for (int key = 0; key < keys; ++key) {
      store(tile[key] + lane, function(load(tile[key] + lane), key, lane));
    }
  }
}

/// What the options mean for the queries of one tile.
class TileRules {
 public:
  TileRules() = default;
  [[gnu::noinline, gnu::flatten]] TileRules(const Call& call, const BlockRows& rows, QueryTile tile)
      : call_(&call), sequence_(&rows.sequence()), tile_(tile), chosen_(rows.chosen()) {
    const Problem& problem = call.problem;
    // The GEMMs for few queries apply each key head's descale themselves.
    if (problem.has_descale && !rows.few()) {
      descale_ = rows.descale(0) * rows.descale(1);
      value_scale_ = rows.descale(2);
    }
    if (problem.dropout) value_scale_ *= problem.dropout->keep_scale;
    scale_ = problem.score.scale * descale_;
    // When nothing is added to q . k, the scale is left to the exponential, which saves a pass.
    const bool plain = problem.program.is_identity() && !problem.bias[0];
    if (plain && scale_ > 0x1p-32F && scale_ <= 1) unit_ = scale_;
  }

  [[nodiscard]] QueryTile queries() const { return tile_; }
  [[nodiscard]] int lanes() const { return tile_.lanes(); }
  /// What the tile's entries have to be multiplied by to be scores.
  [[nodiscard]] float unit() const { return unit_; }
  /// What the weighted mean of V has to be multiplied by to be the output.
  [[nodiscard]] float value_scale() const { return value_scale_; }

  template <class Body>
  void for_each_query(Body body) const {
    const QueryTile tile = tile_;
    int lane = 0;
    for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
      const i64 first = call_->row_index(*sequence_, head, 0);
      for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
        body(Query{lane++, head, row, first + row});
      }
    }
  }

  [[nodiscard]] TileShape shape(Range keys) const {
    const int diagonal = tile_.rows.begin + sequence_->high - keys.begin;
    const bool on_diagonal = tile_.heads.size() == 1 && diagonal < keys.size() - 1;
    return {keys.size(), lanes(), on_diagonal ? diagonal : kTile};
  }

  /// A tile of keys without the masked ones at its end, or nothing if all are masked.
  [[nodiscard]] Range visible(Range keys) const {
    const Range seen = sequence_->keys_of_any(tile_.rows).intersect(keys);
    if (seen.empty()) return {};
    if (is_chosen()) return seen;
    const u32 flags = mask().flags(keys);
    if ((flags & kAnyVisible) == 0) return {};
    keys.end = seen.end;
    if ((flags & kAnyMasked) != 0) keys.end = min(keys.end, mask().end_of_unmasked(keys));
    return keys;
  }

  /// Turns q . k into scores, with minus infinity for those that are masked. Backward passes the
  /// `derivatives` to fill. It must get the same bits as forward, so this is never inlined.
  [[gnu::noinline]] void score(Matrix tile, Range keys,
                               const ScoreDerivatives* derivatives = nullptr) const {
    const Problem& problem = call_->problem;
    const bool runs_first = !problem.program.before_bias.is_identity();
    const float factor = runs_first ? descale_ : scale_;
    if (factor != unit_ && (runs_first || !problem.bias[0])) {
      update(tile, keys.size(), lanes(),
             [=](Floats product, int /*key*/, int /*lane*/) { return product * factor; });
    }
    if (runs_first) run(0, tile, keys, derivatives);
    for (int which = 0; which < 2; ++which) {
      if (!problem.bias[which]) continue;
      add_bias(tile, which == 0 && !runs_first ? scale_ : 1, keys, call_->operands.bias[which]);
    }
    if (!problem.program.after_bias.is_identity()) run(1, tile, keys, derivatives);
    if (!sequence_->keys_of_all(tile_.rows).covers(keys)) mask_outside_band(tile, keys);
    if (is_chosen() ? problem.mask.has_value() : (mask().flags(keys) & kAnyMasked) != 0) {
      const LaneBits bits = is_chosen() ? mask().bits(chosen_, keys) : mask().bits(keys);
      bits.fill_unset(tile, keys.size(), lanes(), -kInfinity);
    }
    if (problem.program.is_custom) mask_spare_lanes(tile, keys);
    if (problem.program.can_fault && call_->fault != nullptr) check_for_faults(tile, keys);
  }

  /// The scores that dropout keeps.
  [[nodiscard]] LaneBits kept(const DropoutRule& rule, Range keys) const {
    const u64 key = *call_->operands.dropout_key;
    return is_chosen()
               ? chosen_dropout_bits(rule, key, sequence_->index, chosen_, tile_.heads, keys)
               : dropout_bits(rule, key, sequence_->index, tile_, keys);
  }

  /// Adds a tile of the scores' gradient to float32 sums in the shape of a bias.
  [[gnu::noinline]] void add_to_dbias(Matrix tile, Range keys, const Strided& sums,
                                      Matrix spare) const {
    const Rows rows = bias_rows(sums, keys);
    transpose(tile, keys.size(), lanes(), spare);
    const RowStarts starts(rows);
    for (int lane = 0; lane < rows.count(); ++lane) {
      auto* total = starts.at<float>(lane);
      for (int key = 0; key < rows.columns; key += kLanes) {
        const Floats part = load(spare[lane] + key);
        const int left = rows.columns - key;
        if (sums.column == 0) {
          *total += sum_of_lanes(part);
        } else {
          store(total + key, 1, left, load(total + key, 1, left) + part);
        }
      }
    }
  }

  /// One step of the chain rule: turns the gradient of the results of the function before (0) or
  /// after (1) the biases into that of its scores, and adds to `captured_terms`.
  void chain(int which, Matrix tile, Range keys, const ScoreDerivatives& derivatives,
             const std::array<float*, kMaxCaptured>& captured_terms) const {
    for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
      if (!function(which).captures(tensor) || !call_->problem.differentiates(tensor)) continue;
      const Matrix factors = derivatives.by_captured[tensor];
      float sums[kTile];
      for (int lane = 0; lane < lanes(); lane += kLanes) {
        Floats sum{};
        for (int key = 0; key < keys.size(); ++key) {
          sum += times(load(tile[key] + lane), load(factors[key] + lane));
        }
        store(sums + lane, sum);
      }
      for_each_query([&](Query query) { captured_terms[tensor][query.index] += sums[query.lane]; });
    }
    if (function(which).has_unit_derivative()) return;
    update(tile, keys.size(), lanes(),
           [factors = derivatives.by_score[which]](Floats gradient, int key, int lane) {
             return times(gradient, load(factors[key] + lane));
           });
  }

  /// Adds to the gradients of the tables, given that of the final scores.
  [[gnu::noinline, gnu::flatten]] void add_to_tables(
      Matrix tile, Range keys, const ScoreDerivatives& derivatives,
      const std::array<ScatterSum, kMaxTables>& sums) const {
    const auto atomic_add = [](auto* sum, auto term) {
      std::atomic_ref(*sum).fetch_add(term, std::memory_order_relaxed);
    };
    const ScoreProgram& program = call_->problem.program;
    for (int i = 0; i < program.lookup_count; ++i) {
      const Lookup lookup = program.lookups[i];
      ScatterRun<decltype(atomic_add)> run{sums[lookup.table]};
      // Terms for one element follow each other best along an axis that it does not vary with.
      const bool by_rows = (call_->problem.nodes[lookup.element].axes & kVariesByQuery) != 0;
      for (int line = 0; line < (by_rows ? lanes() : keys.size()); ++line) {
        for (int along = 0; along < (by_rows ? keys.size() : lanes()); ++along) {
          const int key = by_rows ? along : line;
          const int lane = by_rows ? line : along;
          if (tile[key][lane] == 0) continue;
          run.add(read<int>(derivatives.elements[i][key] + lane),
                  tile[key][lane] * derivatives.by_lookup[i][key][lane]);
        }
        run.finish();
      }
    }
  }

  /// Multiplies the tile by `factor` first.
  [[gnu::noinline]] void add_bias(Matrix tile, float factor, Range keys,
                                  const Strided& bias) const {
    if (is_chosen()) return add_chosen_bias(tile, factor, keys, bias);
    constexpr int kPitch = pitch_of(kTile);
    alignas(Floats) float memory[kTile * kPitch];
    Rows rows = bias_rows(bias, keys);
    if ((bias.row == 0 || tile_.rows.size() == 1) && (bias.head == 0 || tile_.heads.size() == 1)) {
      rows.tile = {{tile_.heads.begin, tile_.heads.begin + 1},
                   {tile_.rows.begin, tile_.rows.begin + 1}};
      widen_rows(rows, {memory, kPitch});
      update(tile, keys.size(), lanes(),
             [&](Floats product, int key, int /*lane*/) { return product * factor + memory[key]; });
      return;
    }
    const DenseRows dense(rows, RowStarts(rows), 0, {memory, kPitch});
    const int last = dense.count - 1;
    const int columns = dense.columns;
    with_element(dense.type, [&]<class T> {
      for (int lane = 0; lane <= last; lane += kLanes) {
        for (int key = 0; key < columns; key += kLanes) {
          Square square;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            square.row[i] = load(dense.starts.at<T>(min(lane + i, last)) + key);
          }
          square.transpose();
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            store(tile[key + i] + lane, load(tile[key + i] + lane) * factor + square.row[i]);
          }
        }
      }
    });
  }

 private:
  [[nodiscard]] bool is_chosen() const { return chosen_.keys != nullptr; }

  [[gnu::noinline, gnu::flatten]] void add_chosen_bias(Matrix tile, float factor, Range slots,
                                                       const Strided& bias) const {
    with_element(bias.type, [&]<class T> {
      update(tile, slots.size(), lanes(), [&](Floats product, int slot, int lane) {
        const i64 first = bias.offset(sequence_->batch, tile_.heads.begin + lane, chosen_.row,
                                      chosen_.keys[slots.begin + slot]);
        return product * factor + load(bias.at<T>(first), bias.head, lanes() - lane);
      });
    });
  }

  [[nodiscard]] Rows bias_rows(const Strided& bias, Range keys) const {
    return {bias, sequence_->batch, tile_, 0, keys.size(), keys.begin};
  }

  /// For each lane, its row counted from the first of the tile.
  [[nodiscard]] Ints rows_of(int lane) const {
    const Ints lanes = lane_numbers() + lane;
    return tile_.heads.size() == 1 ? lanes : lanes - heads_of(lane) * tile_.rows.size();
  }
  [[nodiscard]] Ints heads_of(int lane) const {
    const Floats middles = __builtin_convertvector(lane_numbers() + lane, Floats) + 0.5F;
    return __builtin_convertvector(middles / static_cast<float>(tile_.rows.size()), Ints);
  }

  [[nodiscard]] TileMask mask() const { return {*call_, sequence_->batch, tile_}; }

  [[nodiscard]] const ScoreFunction& function(int which) const {
    const ScoreProgram& program = call_->problem.program;
    return which == 0 ? program.before_bias : program.after_bias;
  }

  [[nodiscard]] ScoreLeaves leaves_of(const ScoreFunction& function, int lane) const {
    const Ints heads = heads_of(lane);
    ScoreLeaves leaves{call_->operands, *sequence_, heads + tile_.heads.begin,
                       rows_of(lane) + (tile_.rows.begin + chosen_.row)};
    leaves.chosen = chosen_.keys;
    for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
      if (!function.captures(tensor)) continue;
      const Strided& values = call_->operands.captured[tensor];
      for (int head = heads[0]; head <= heads[kLanes - 1] && head < tile_.heads.size(); ++head) {
        const i64 element = values.offset(sequence_->batch, tile_.heads.begin + head);
        leaves.captured[tensor] =
            heads == head ? splat(element_of(values, element)) : leaves.captured[tensor];
      }
    }
    return leaves;
  }

  [[gnu::noinline]] void run(int which, Matrix tile, Range keys,
                             const ScoreDerivatives* derivatives) const {
    const ScoreFunction& function = this->function(which);
    const auto for_each_derivative = [&](auto visit) {
      if (derivatives == nullptr) return;
      if (!function.has_unit_derivative()) visit(function.by_score, derivatives->by_score[which]);
      for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
        if (!function.captures(tensor) || !call_->problem.differentiates(tensor)) continue;
        visit(function.by_captured[tensor], derivatives->by_captured[tensor]);
      }
      const ScoreProgram& program = call_->problem.program;
      for (int i = 0; which == 1 && i < program.lookup_count; ++i) {
        visit(program.lookups[i].factor, derivatives->by_lookup[i]);
        visit(program.lookups[i].element, derivatives->elements[i]);
      }
    };
    int last = function.value;
    bool in_place = true;
    for_each_derivative([&](int node, Matrix /*to*/) {
      last = max(last, node);
      in_place = false;
    });
    ScoreInterpreter interpreter(call_->problem.nodes, function.first, last);
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const ScoreLeaves leaves = leaves_of(function, lane);
      for (int key = 0; key < keys.size(); key += interpreter.most_keys()) {
        const auto part = [&](Matrix whole) { return Matrix{whole[key] + lane, whole.pitch}; };
        const int first = keys.begin + key;
        interpreter.run(part(tile), keys.intersect({first, first + interpreter.most_keys()}),
                        leaves, in_place);
        for_each_derivative([&](int node, Matrix to) { interpreter.copy(node, part(to)); });
        interpreter.copy(function.value, part(tile));
      }
    }
  }

  /// The lanes past the last query, where a custom function may have given anything.
  void mask_spare_lanes(Matrix tile, Range keys) const {
    const int first = lanes() / kLanes * kLanes;
    update(tile.from_column(first), keys.size(), lanes() - first,
           [spare = lane_numbers() + first >= lanes()](Floats score, int /*key*/, int /*lane*/) {
             return spare ? splat(-kInfinity) : score;
           });
  }

  /// Masked scores are -inf by now, so only visible ones can be bad.
  [[gnu::noinline]] void check_for_faults(Matrix tile, Range keys) const {
    Ints bad{};
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      for (int key = 0; key < keys.size(); ++key) {
        bad |= bits_of(load(tile[key] + lane)) == kBadScore;
      }
    }
    if (sum_of_lanes(__builtin_convertvector(bad, Floats)) != 0)
      __atomic_store_n(call_->fault, true, __ATOMIC_RELAXED);
  }

  /// A score of probability 0 has no gradient, whatever the function's derivative is there.
  static Floats times(Floats gradient, Floats factor) {
    return gradient == 0 ? gradient : gradient * factor;
  }

  [[gnu::noinline]] void mask_outside_band(Matrix tile, Range keys) const {
    const int corner = tile_.rows.begin - keys.begin;
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const Ints first = rows_of(lane) + (corner + sequence_->low);
      const Ints last = rows_of(lane) + (corner + sequence_->high);
      for (int key = 0; key < keys.size(); ++key) {
        const Floats score = key < first ? splat(-kInfinity) : load(tile[key] + lane);
        store(tile[key] + lane, key > last ? splat(-kInfinity) : score);
      }
    }
  }

  const Call* call_ = nullptr;
  const Sequence* sequence_ = nullptr;
  QueryTile tile_;
  ChosenKeys chosen_;
  float descale_ = 1;
  float scale_ = 1;  ///< With the descales of q and k.
  float unit_ = 1;
  float value_scale_ = 1;
};

template <class Tile>
bool any_sees(const Tile* tiles, int count, Range keys) {
  const auto sees = [&](const Tile& tile) { return !tile.rules.visible(keys).empty(); };
  return std::ranges::any_of(tiles, tiles + count, sees);
}

}  // namespace rapt::cpu::RAPT_ISA
