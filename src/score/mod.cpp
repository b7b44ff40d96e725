// Reads the instructions of a `ScoreMod`. Exported programs store them, so a name keeps its
// meaning.
#include "score/mod.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <sstream>

#include "core/check.hpp"

namespace rapt::score {
namespace {

using enum ScoreType;
using Operands = std::span<const Expression>;

Expression zero(const Expression& like) { return like.graph->constant(0); }
Expression is_zero(const Expression& a) { return compare(ScoreOp::equal, a, zero(a)); }
Expression is_negative(const Expression& a) { return compare(ScoreOp::less, a, zero(a)); }
Expression both(const Expression& a, const Expression& b) { return apply(ScoreOp::bit_and, a, b); }

/// Whether `rest`, which is what division towards 0 leaves, has another sign than `divisor`.
Expression overshoots(const Expression& rest, const Expression& divisor) {
  if (is_positive_integer(divisor)) return is_negative(rest);
  return both(is_zero(is_zero(rest)),
              apply(ScoreOp::bit_xor, is_negative(rest), is_negative(divisor)));
}

Expression remainder(Operands x) {
  const Expression rest = apply(ScoreOp::fmod, x[0], x[1]);
  return where(overshoots(rest, x[1]), rest + x[1], rest);
}

Expression trunc_divide(Operands x) {
  if (std::max(x[0].type(), x[1].type()) != float32) return x[0] / x[1];
  return apply(ScoreOp::round, (x[0] - apply(ScoreOp::fmod, x[0], x[1])) / x[1]);
}

Expression floor_divide(Operands x) {
  return trunc_divide(x) - overshoots(apply(ScoreOp::fmod, x[0], x[1]), x[1]);
}

struct Instruction {
  std::size_t operands;
  std::function<Expression(Operands)> apply;
  bool takes_floats = true;
};

const std::map<std::string, Instruction>& instructions() {
  using enum ScoreOp;
  const auto one = [](ScoreOp op) {
    return Instruction{1, [=](Operands x) { return apply(op, x[0]); }};
  };
  const auto two = [](ScoreOp op) {
    return Instruction{2, [=](Operands x) { return apply(op, x[0], x[1]); },
                       op < index || op > shift_right};
  };
  const auto to = [](ScoreType type) {
    return Instruction{1, [=](Operands x) { return as_type(x[0], type); }};
  };
  // clang-format off
  static const auto& table = *new std::map<std::string, Instruction>{
      {"add", two(add)}, {"sub", two(subtract)}, {"mul", two(multiply)}, {"fmod", two(fmod)},
      {"minimum", two(minimum)}, {"maximum", two(maximum)}, {"pow", two(pow)},
      {"bitwise_and", two(bit_and)}, {"bitwise_or", two(bit_or)}, {"bitwise_xor", two(bit_xor)},
      {"bitwise_left_shift", two(shift_left)}, {"bitwise_right_shift", two(shift_right)},
      {"abs", one(abs)}, {"floor", one(floor)}, {"round", one(round)}, {"sqrt", one(sqrt)},
      {"exp", one(exp)}, {"exp2", one(exp2)}, {"expm1", one(expm1)}, {"log", one(log)},
      {"log1p", one(log1p)}, {"sin", one(sin)}, {"cos", one(cos)}, {"atan", one(atan)},
      {"tanh", one(tanh)}, {"sigmoid", one(sigmoid)}, {"erf", one(erf)},
      {"to_int", to(int32)}, {"to_long", to(int64)}, {"to_float", to(float32)},
      {"div", {2, [](Operands x) { return as_type(x[0], float32) / x[1]; }}},
      {"trunc_divide", {2, trunc_divide}}, {"floor_divide", {2, floor_divide}},
      {"remainder", {2, score::remainder}},
      {"lt", {2, [](Operands x) { return compare(less, x[0], x[1]); }}},
      {"eq", {2, [](Operands x) { return compare(equal, x[0], x[1]); }}},
      {"ne", {2, [](Operands x) { return is_zero(compare(equal, x[0], x[1])); }}},
      {"le", {2, [](Operands x) {
         return apply(bit_or, compare(less, x[0], x[1]), compare(equal, x[0], x[1])); }}},
      {"where", {3, [](Operands x) { return where(is_zero(x[0]), x[2], x[1]); }}},
      {"detach", {1, [](Operands x) { return x[0].graph->detach(x[0]); }}},
  };
  // clang-format on
  return table;
}

class Reader {
 public:
  Reader(const ScoreMod& mod, const Expression& score, const Problem& problem)
      : numbers_(mod.numbers), score_(score), problem_(problem) {
    constexpr int kMostInstructions = 1000;  // It bounds the depth of the recursions over them.
    if (std::ranges::count(mod.code, ';') >= kMostInstructions) {
      bad_value("score_mod is too long: it may have ", kMostInstructions, " instructions");
    }
    std::istringstream code(mod.code);
    while (std::getline(code, text_, ';')) values_.push_back(read());
    if (!numbers_.empty()) bad_value("score_mod has more numbers than its code uses");
  }

  [[nodiscard]] Expression result() const { return as_type(values_.back(), float32); }

 private:
  [[noreturn]] void refuse(const auto&... reason) const {
    bad_value("score_mod has the instruction '", text_.c_str(), "', but ", reason...);
  }

  Expression read() {
    static const auto& positions =
        *new std::map<std::string, ScoreOp>{{"sequence", ScoreOp::sequence},
                                            {"head", ScoreOp::head},
                                            {"query", ScoreOp::query},
                                            {"key", ScoreOp::key}};
    std::istringstream words(text_);
    std::string name;
    std::size_t table = 0;
    words >> name;
    if (name == "load" && !(words >> table)) refuse("it names no tensor");
    std::vector<Expression> operands;
    for (std::size_t index = 0; words >> index;) {
      if (index >= values_.size()) refuse("an operand must be an earlier instruction");
      operands.push_back(values_[index]);
    }
    if (!words.eof()) refuse("operands must be numbers");
    const bool any_float = std::ranges::count(operands, float32, &Expression::type) > 0;
    if (name == "load") return load(table, operands, any_float);
    if (operands.empty()) {
      if (name == "score") return score_;
      if (positions.contains(name)) return graph_.position(positions.at(name));
      if (name == "int" || name == "long" || name == "float") return number(name);
    }
    const auto found = instructions().find(name);
    if (found == instructions().end()) refuse("there is no such operation");
    const Instruction& instruction = found->second;
    if (operands.size() != instruction.operands)
      refuse("it takes ", instruction.operands, " operands");
    if (any_float && !instruction.takes_floats) refuse("it takes only integers");
    return instruction.apply(operands);
  }

  Expression number(const std::string& name) {
    if (numbers_.empty()) refuse("no number is left for it");
    const double value = numbers_.front();
    numbers_ = numbers_.subspan(1);
    if (name == "float") return graph_.scalar(value);
    const double limit = name == "int" ? 0x1p31 : 0x1p53;
    // A double cannot tell 2^53 from its neighbour.
    if (value != std::floor(value) || std::abs(value + (name == "int" ? 0.5 : 0)) >= limit) {
      refuse("its number ", value, " must be an integer of a size under ", limit);
    }
    return graph_.scalar(value, name == "int" ? int32 : int64);
  }

  Expression load(std::size_t table, Operands indices, bool any_float) {
    const std::optional<TableSpec> spec =
        table < kMaxTables ? problem_.tables.at(table) : std::nullopt;
    if (!spec) refuse("score_tensors[", table, "] is not given");
    if (std::ssize(indices) != spec->shape.rank()) {
      refuse("that tensor has shape ", spec->shape, ", and needs an index for each axis");
    }
    if (any_float) refuse("an index must be an integer");
    return graph_.load(static_cast<int>(table), *spec, indices);
  }

  std::span<const double> numbers_;
  const Expression& score_;
  const Problem& problem_;
  Graph& graph_ = *score_.graph;
  std::string text_;
  std::vector<Expression> values_;
};

}  // namespace

Expression apply(const ScoreMod& mod, const Expression& score, const Problem& problem) {
  return mod.code.empty() ? score : Reader(mod, score, problem).result();
}

}  // namespace rapt::score
