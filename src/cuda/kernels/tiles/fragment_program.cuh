// Runs a score program on a warp's fragment, with as little as possible left for each score.
//
// A term of the query alone, of the key alone, or of their difference has few values in a fragment.
// A lane computes those of its two rows. The warp's lanes divide those of the columns and of the
// diagonals, and pass them on by shuffles. That happens while the GEMM runs, so their loads cost no
// waiting either.
//
// Index checks only raise a flag. If a lane's is up, the warp goes back to find the bad scores.
// And if the fragment's largest input is small enough, a tanh needs only its polynomial.
#pragma once

#include "cuda/kernels/tiles/gather_fragment.cuh"
#include "cuda/kernels/tiles/hoisting.cuh"

namespace rapt::cuda {

/// `kMask` is the call's, and decides which faults count. `kSpareFragment` says that the kernel has
/// the registers for another fragment.
template <ScoreProgram kProgram, int kColumns, bool kTransposed, MaskKind kMask,
          bool kSpareFragment>
class FragmentProgram {
 public:
  static constexpr int kCount = kColumns / 2;
  using Scores = float[kCount];

  /// Does what all the fragments with these rows share. It can `run` only once it is `at` one.
  RAPT_INLINE FragmentProgram(const ScoreParams& params, const Sequence& sequence, int head,
                              int row)
      : params_(params), sequence_(sequence), head_(head), row_(row) {
    program_.load(params, sequence.batch, head);
    if constexpr (kKeepsRows) hold_for_rows(held_);
  }

  /// Starts on the fragment from `column` on. Call it while that fragment's GEMM runs.
  [[nodiscard]] RAPT_INLINE FragmentProgram at(int column) const {
    FragmentProgram moved = *this;
    moved.move_to(column);
    return moved;
  }

  RAPT_INLINE void move_to(int column) {
    column_ = column;
    if constexpr (kProgram.reads_positions()) {
      const int lane = ptx::lane_here();
      const int apart = row_ + lane_row(lane) - column - lane_column(lane);
      distance_ = static_cast<float>(sequence_.offset + (kTransposed ? -apart : apart));
    }
    if constexpr (kHoldsEarly) hold(held_);
    if constexpr (loads_matrix_early())
      load_matrix<kEarlyMatrix, 0, kCount>(held_, ptx::lane_here(), matrix_);
  }

  /// Whether `move_to` loads a value for each score. Those come from L2, which takes longer than a
  /// GEMM, so call it a whole iteration ahead.
  static constexpr bool loads_matrix_early() { return kEarlyMatrix >= 0; }

  /// Applies `kFunction` to the scores, times the scale if `kScales`. Unless `kFactor` is `kNone`,
  /// it calls `on_factor(i, factor, element)` as `map_scores` does.
  template <ScoreFunction kFunction, bool kScales, u8 kFactor, u8 kElement, class OnFactor>
  RAPT_INLINE void run(Scores& scores, OnFactor on_factor) const {
    constexpr bool kIsLast = kFunction.value == kProgram.after_bias.value;
    // In backward, a visible fault has already made its row's statistics NaN.
    constexpr bool kReports = kProgram.can_fault && kIsLast && !kTransposed;
    const int lane = ptx::lane_here();
    if constexpr (kPlan.is_long) {
      const auto function = [&](int i, float score, auto pass_on) {
        return program_.template run<kFunction, kFactor, kElement>(
            params_, kScales ? score * params_.rule.scale : score, place_of(lane, i), pass_on);
      };
      map_scores<kFactor != ScoreNode::kNone, true>(scores, function, on_factor);
      if constexpr (kReports) report(scores, lane);
    } else {
      constexpr Pass kPass{.first = kFunction.first,
                           .value = kIsLast ? kPlan.value : kFunction.value,
                           .factor = kFactor,
                           .element = kElement,
                           .scales = kScales,
                           .checks = kReports && kPlan.condition != ScoreNode::kNone};
      Held held = held_;
      if constexpr (!kHoldsEarly && kPlan.feeds != 0) hold(held);
      if constexpr (kTanh<kPass> >= 0) apply_tanh<kPass>(scores, held);
      map<kPass>(scores, held, lane, on_factor);
      if constexpr (kPass.checks) {
        if (__builtin_expect(ptx::any(held.may_fault), 0)) mark_faults(scores);
      } else if constexpr (kReports) {
        report(scores, lane);
      }
    }
  }

 private:
  using Program = HeadProgram<kProgram>;
  using Value = typename Program::Value;

  static constexpr Varies kByRow = kTransposed ? Varies::by_key : Varies::by_query;
  static constexpr Varies kByColumn = kTransposed ? Varies::by_query : Varies::by_key;
  static constexpr Hoisting kPlan{kProgram, kByRow};

  // Diagonals are numbered by column minus row. The lanes of a register differ by 14 of them, so 32
  // diagonals serve the registers of three groups of eight columns.
  static constexpr int kGroupsPerCopy = 3;
  static constexpr int kLowestDiagonal = 1 - kWarpRows;

  /// How many values of a node each lane holds.
  static constexpr int copies_of(Varies varies) {
    if (varies == Varies::never) return 1;
    if (varies == kByRow) return 2;
    if (varies == kByColumn) return ceil_div(kColumns, ptx::kWarpThreads);
    return kColumns / 8 / kGroupsPerCopy + 1;
  }

  /// What one pass over the scores computes.
  struct Pass {
    u8 first;
    u8 value;
    u8 factor = ScoreNode::kNone;
    u8 element = ScoreNode::kNone;
    bool scales = false;
    bool checks = false;
  };

  static constexpr Pass kUsual{0, kPlan.value,
                               kTransposed ? kProgram.after_bias.by_score : kPlan.value};

  struct Held {
    Value values[max(kPlan.slots, 1)][max(copies_of(Varies::by_diagonal), 2)];
    bool may_fault;
  };

  struct Fetched {
    Value of_slot[max(kPlan.slots, 1)][kColumns / 4 + 2];
    Value of_matrix[kCount];
  };

  /// The nodes that a pass needs for each score, if it is given the node `known`.
  static constexpr PerNode<bool> needed_by(Pass pass, int known = -1) {
    PerNode<bool> needed;
    for (int i = kNodeCount - 1; i >= pass.first; --i) {
      const bool is_check =
          pass.checks && kPlan.nodes.of[i].is_fault && kFacts[i].varies == Varies::by_both;
      needed.of[i] |= i == pass.value || i == pass.factor || i == pass.element || is_check;
      if (!needed.of[i] || kPlan.is_held(i) || i == known) continue;
      for_each_read(kScoreNodes[i], [&](int operand) { needed.of[operand] = true; });
    }
    return needed;
  }

  /// A tanh of a multiple of the input, if the pass reads the input only through that, or else -1.
  template <Pass kPass>
  static constexpr int kTanh = [] {
    for (int i = kPass.first; i <= kPass.value; ++i) {
      if (kScoreNodes[i].op != ScoreOp::tanh || !kFacts[kScoreNodes[i].a].is_proportional) continue;
      const PerNode<bool> needed = needed_by(kPass, i);
      bool is_alone = needed.of[i];
      for (int other = 0; other < kNodeCount; ++other)
        is_alone &= !needed.of[other] || kScoreNodes[other].op != ScoreOp::input;
      return is_alone ? i : -1;
    }
    return -1;
  }();

  template <Pass kPass>
  static constexpr PerNode<bool> kNeeded = needed_by(kPass, kTanh<kPass>);

  template <Pass kPass>
  static constexpr bool is_needed(int node) {
    return kNeeded<kPass>.of[node];
  }

  /// The registers of the held nodes, or with `of_rows` of those that are the same in all columns.
  /// Nodes that serve only a table's gradient do not count, since most kernels drop them.
  static constexpr int held_registers(bool of_rows) {
    const PerNode<bool> needed = needed_by(kUsual);
    int registers = 0;
    for (int i = 0; i < kNodeCount; ++i) {
      const Varies varies = kFacts[i].varies;
      const bool counts =
          varies == Varies::never || (needed.of[i] && (varies == kByRow || !of_rows));
      if (!kPlan.is_held(i) || !counts) continue;
      registers += copies_of(varies) * (kScoreNodes[i].type == ScoreType::int64 ? 2 : 1);
    }
    return registers;
  }

  // Nodes are held during a GEMM only if they take few registers, and the warp cannot diverge.
  static constexpr bool kMayHold = kPlan.feeds != 0 && !kPlan.is_long && !kPlan.branches;
  static constexpr bool kKeepsRows = kMayHold && held_registers(true) <= 6;
  static constexpr bool kHoldsEarly = kMayHold && held_registers(false) <= 10;

  [[nodiscard]] RAPT_INLINE ScorePlace place_of(int lane, int i) const {
    const int row = row_ + lane_row(lane) + 8 * half_of(i);
    const int column = column_ + lane_column(lane) + column_of(i);
    const auto step = static_cast<float>(8 * half_of(i) - column_of(i));
    if constexpr (kTransposed) return {sequence_.index, head_, column, row, distance_ - step};
    return {sequence_.index, head_, row, column, distance_ + step};
  }

  template <int kIndex>
  static RAPT_INLINE bool is_faulty(const Value* values) {
    constexpr ScoreNode kNode = kScoreNodes[kIndex];
    if constexpr (kNode.op == ScoreOp::index) {
      const u32 size = values[kNode.b].narrow;
      return values[kNode.a].narrow + size >= 2 * size;  // It may count from the end.
    } else {
      return values[kIndex].narrow < 0;
    }
  }

  RAPT_INLINE void hold_for_rows(Held& held) const {
    const int lane = ptx::lane_here();
    hold_those<Varies::never>(held, lane);
    hold_those<kByRow>(held, lane);
  }

  RAPT_INLINE void hold(Held& held) const {
    if constexpr (!kKeepsRows) hold_for_rows(held);
    const int lane = ptx::lane_here();
    hold_those<kByColumn>(held, lane);
    hold_those<Varies::by_diagonal>(held, lane);
    if constexpr (kPlan.branches) __syncwarp();
  }

  /// Where a lane computes its `copy` of the nodes that vary so. A position that is masked anyway
  /// is replaced by one that is not, so that it raises no false alarm.
  [[nodiscard]] RAPT_INLINE ScorePlace held_place(Varies varies, int lane, int copy) const {
    ScorePlace place{sequence_.index, head_};
    if (varies == Varies::by_diagonal) {
      const int diagonal = column_ - row_ + kLowestDiagonal + 8 * kGroupsPerCopy * copy + lane;
      place.key =
          clamp(kTransposed ? -diagonal : diagonal, max(sequence_.low, 1 - sequence_.q_rows),
                min(sequence_.high, sequence_.k_rows - 1));
      place.distance = static_cast<float>(sequence_.offset - place.key);
    } else {
      const int position = varies == kByRow ? row_ + lane_row(lane) + 8 * copy
                                            : column_ + lane + ptx::kWarpThreads * copy;
      place.query = min(position, sequence_.q_rows - 1);
      place.key = min(position, sequence_.k_rows - 1);
    }
    return place;
  }

  template <Varies kVaries>
  RAPT_INLINE void hold_those(Held& held, int lane) const {
    constexpr int kBit = Hoisting::bit_of(kVaries);
    constexpr int kCopies = (kPlan.feeds & kBit) != 0 ? copies_of(kVaries) : 0;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const ScorePlace place = held_place(kVaries, lane, copy);
      Value values[kNodeCount];
      for_each_node<0, kNodeCount - 1>([&]<int kIndex>() __attribute__((always_inline)) {
        constexpr Hoisting::Node kHere = kPlan.nodes.of[kIndex];
        if constexpr ((kHere.feeds & kBit) != 0) {
          program_.template compute<kIndex>(params_, 0, place, values);
          if constexpr (kFacts[kIndex].varies == kVaries) {
            if constexpr (kPlan.is_held(kIndex)) held.values[kHere.slot][copy] = values[kIndex];
            if constexpr (kHere.is_fault) held.may_fault |= is_faulty<kIndex>(values);
          }
        } else if constexpr (kPlan.is_held(kIndex) && kFacts[kIndex].varies == Varies::never) {
          values[kIndex] = held.values[kHere.slot][0];
        }
      });
    }
  }

  /// The held value of a node for register `i`. Registers come in order, and `fetched` keeps what
  /// earlier ones got from other lanes.
  template <int kIndex>
  static RAPT_INLINE void fetch(const Held& held, int lane, int i, Value* fetched, Value& result) {
    constexpr Varies kVaries = kFacts[kIndex].varies;
    constexpr ScoreType kType = kScoreNodes[kIndex].type;
    constexpr int kSlot = kPlan.nodes.of[kIndex].slot;
    const auto& copies = held.values[kSlot];
    if constexpr (kVaries == Varies::never || kVaries == kByRow) {
      result = copies[kVaries == kByRow ? half_of(i) : 0];
    } else {
      // The lower row is on the diagonals that the upper one had eight columns earlier.
      constexpr bool kDiagonal = kVaries == Varies::by_diagonal;
      constexpr int kGroups = kDiagonal ? kGroupsPerCopy : ptx::kWarpThreads / 8;
      const int group = i / 4 + (kDiagonal ? 1 - half_of(i) : 0);
      Value& known = fetched[2 * group + i % 2];
      if (half_of(i) == 0 || (group == 0 && kDiagonal)) {
        const int first = lane_column(lane) + (kDiagonal ? 7 - lane_row(lane) : 0);
        Value from = copies[group / kGroups];
        known.template as<kType>() =
            ptx::shfl(from.template as<kType>(), first + group % kGroups * 8 + i % 2);
      }
      result = known;
    }
  }

  /// A node that is not held, in the form that a fragment's scores can share best.
  template <int kIndex, bool kScales>
  RAPT_INLINE void compute(float input, int lane, int i, Value* values) const {
    constexpr ScoreNode kNode = kScoreNodes[kIndex];
    constexpr int kSign =
        ScoreAnalysis::difference_sign(kScoreNodes, kNode) * (kTransposed ? -1 : 1);
    Value& result = values[kIndex];
    if constexpr (kSign != 0) {
      const int first = kSign * (column_ + lane_column(lane) - row_ - lane_row(lane));
      const int step = kSign * (column_of(i) - 8 * half_of(i));
      result.narrow = first + step;
      result.real = static_cast<float>(first) + static_cast<float>(step);
    } else if constexpr (kScales && kNode.op == ScoreOp::multiply &&
                         kScoreNodes[kNode.a].op == ScoreOp::input &&
                         kScoreNodes[kNode.b].op == ScoreOp::scalar) {
      result.real = input * (params_.rule.scale * values[kNode.b].real);
    } else if constexpr (kNode.op < ScoreOp::cast) {
      program_.template compute<kIndex>(params_, kScales ? input * params_.rule.scale : input,
                                        place_of(lane, i), values);
    } else {
      // Only a leaf reads the place. Even unused, it would take a quarter of the time to compile.
      program_.template compute<kIndex>(params_, 0, {}, values);
    }
  }

  /// Replaces each input by the pass's `kTanh`.
  template <Pass kPass>
  RAPT_INLINE void apply_tanh(Scores& scores, Held& held) const {
    constexpr Pass kOperand{
        .first = kPass.first, .value = kScoreNodes[kTanh<kPass>].a, .scales = kPass.scales};
    map<kOperand>(scores, held, 0, 0);
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest[i % 2] = fmaxf(largest[i % 2], fabsf(scores[i]));
    if (__builtin_expect(ptx::any(fmaxf(largest[0], largest[1]) >= kSmallTanh), 0)) {
#pragma unroll
      for (float& score : scores) score = any_tanh(score);
    } else {
#pragma unroll
      for (float& score : scores) score = small_tanh(score);
    }
  }

  /// The first load in a pass whose offset is a term of the row plus one of the column, or -1.
  template <Pass kPass>
  static constexpr int kMatrix = [] {
    for (int i = 0; i < kNodeCount && !kTransposed; ++i) {
      if (!kNeeded<kPass>.of[i] || kScoreNodes[i].op != ScoreOp::load) continue;
      const ScoreNode& offset = kScoreNodes[kScoreNodes[i].a];
      if (offset.op == ScoreOp::add && kFacts[offset.a].varies == kByRow &&
          kFacts[offset.b].varies == kByColumn && kPlan.is_held(offset.a) &&
          kPlan.is_held(offset.b)) {
        return i;
      }
    }
    return -1;
  }();

  /// That load, if `move_to` makes it.
  static constexpr int kEarlyMatrix = [] {
    if constexpr (kSpareFragment && kHoldsEarly) {
      constexpr int kLoad = kMatrix<kUsual>;
      return kLoad >= 0 && kScoreNodes[max(kLoad, 0)].type != ScoreType::int64 ? kLoad : -1;
    }
    return -1;
  }();

  /// Loads that node for the registers from `kFirst` to `kEnd`.
  template <int kIndex, int kFirst, int kEnd>
  RAPT_INLINE void load_matrix(const Held& held, int lane, Value* loaded) const {
    constexpr ScoreNode kNode = kScoreNodes[kIndex];
    constexpr ScoreNode kOffset = kScoreNodes[kNode.a];
    constexpr Scalar kType{kNode.c};
    gather_fragment<kFirst, kEnd>(
        table_of<kType>(params_.tables[kNode.b]), held.values[kPlan.nodes.of[kOffset.a].slot],
        held.values[kPlan.nodes.of[kOffset.b].slot], lane, [&](int i, auto element) {
          loaded[i].template as<kNode.type>() = value_of<kType>(element);
        });
  }

  template <Pass kPass, class OnFactor>
  RAPT_INLINE void map_one(Scores& scores, Held& held, int lane, int i, Fetched& fetched,
                           OnFactor& on_factor) const {
    Value values[kNodeCount];
    for_each_node<kPass.first, kNodeCount - 1, is_needed<kPass>>([&]<int kIndex>() __attribute__((
        always_inline)) {
      constexpr Hoisting::Node kHere = kPlan.nodes.of[kIndex];
      if constexpr (kPlan.is_held(kIndex)) {
        fetch<kIndex>(held, lane, i, fetched.of_slot[kHere.slot], values[kIndex]);
      } else if constexpr (kIndex == kTanh<kPass>) {
        values[kIndex].real = scores[i];
      } else if constexpr (kIndex == kEarlyMatrix) {
        values[kIndex] = matrix_[i];
      } else if constexpr (kIndex == kMatrix<kPass>) {
        values[kIndex] = fetched.of_matrix[i];
      } else {
        compute<kIndex, kPass.scales>(scores[i], lane, i, values);
        if constexpr (kPass.checks && kHere.is_fault && kFacts[kIndex].varies == Varies::by_both)
          held.may_fault |= is_faulty<kIndex>(values);
      }
    });
    scores[i] = values[kPass.value].real;
    if constexpr (kPass.element != ScoreNode::kNone) {
      on_factor(i, values[kPass.factor].real, values[kPass.element].narrow);
    } else if constexpr (kPass.factor != ScoreNode::kNone) {
      on_factor(i, values[kPass.factor].real, 0);
    }
  }

  /// NVRTC 13.0 would unroll a loop too late to keep the caller's objects out of local memory.
  template <Pass kPass, class OnFactor>
  RAPT_INLINE void map(Scores& scores, Held& held, int lane, OnFactor on_factor) const {
    Fetched fetched;
    for_each_node<0, kCount - 1>([&]<int kRegister>() __attribute__((always_inline)) {
      if constexpr (kMatrix<kPass> >= 0 && kMatrix<kPass> != kEarlyMatrix) {
        constexpr ScoreNode kLoad = kScoreNodes[kMatrix<kPass>];
        constexpr int kAtOnce = kLoad.type == ScoreType::int64 ? 16 : 32;
        if constexpr (kRegister % kAtOnce == 0) {
          load_matrix<kMatrix<kPass>, kRegister, min(kRegister + kAtOnce, kCount)>(
              held, lane, fetched.of_matrix);
        }
      }
      map_one<kPass>(scores, held, lane, kRegister, fetched, on_factor);
    });
  }

  /// The slow way, which is rare: finds the scores that have a fault, and makes them bad.
  RAPT_INLINE void mark_faults(Scores& scores) const {
    constexpr ScoreFunction kCondition{kProgram.after_bias.first, kPlan.condition};
    const int lane = ptx::lane_here();
#pragma unroll
    for (int first = 0; first < kCount; first += 32) {
      u32 bad = 0;
#pragma unroll 1
      for (int i = first; i < min(first + 32, kCount); ++i)
        bad |= u32{program_.template run<kCondition>(params_, 0, place_of(lane, i)) != 0} << i % 32;
      __syncwarp();
#pragma unroll
      for (int i = first; i < min(first + 32, kCount); ++i)
        scores[i] = (bad >> i % 32 & 1) != 0 ? __uint_as_float(kBadScore) : scores[i];
    }
    report(scores, lane);
  }

  RAPT_INLINE void report(const Scores& scores, int lane) const {
    report_faults<kMask>(params_, sequence_, scores, [&](int i) { return place_of(lane, i); });
  }

  const ScoreParams& params_;
  const Sequence& sequence_;
  int head_;
  int row_;
  int column_ = 0;
  float distance_ = 0;  ///< Of the lane's first score.
  Program program_;
  Held held_ = {};
  Value matrix_[kEarlyMatrix >= 0 ? kCount : 1] = {};
};

}  // namespace rapt::cuda
