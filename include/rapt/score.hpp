#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <rapt/tensor.hpp>

namespace rapt {

inline constexpr std::size_t kMaxScoreTensors = 8;

/// A function that is applied to each score, after the scale, softcap, biases and ALiBi. Make one
/// with `mod::compile`. Functions with the same `code` share their kernels.
struct RAPT_API ScoreMod {
  /// Instructions such as "add 0 1", separated by ';'. Operands are earlier instructions, and the
  /// last instruction is the result. Empty for no function.
  std::string code{};
  std::vector<double> numbers{};  ///< One for each instruction "int", "long" or "float".

  bool operator==(const ScoreMod& other) const;
};

/// Builds a `ScoreMod`, with the meanings and type promotion of PyTorch's operations:
///
///     using namespace rapt::mod;
///     options.score_mod = compile(score() + load(0, {head(), abs(query() - key())}));
namespace mod {

/// An int32, int64 or float32 expression. A comparison gives 0 or 1.
class RAPT_API Value {
 public:
  Value(int number);
  Value(std::int64_t number);
  Value(double number);
  /// Any instruction that the manual lists.
  explicit Value(std::string name, std::vector<Value> operands = {});

 private:
  struct Node;
  friend RAPT_API ScoreMod compile(const Value& result);

  std::shared_ptr<const Node> node_;
};

RAPT_API ScoreMod compile(const Value& result);

inline Value score() { return Value("score"); }
/// The number of the sequence. With two batch axes it counts through both.
inline Value sequence() { return Value("sequence"); }
inline Value head() { return Value("head"); }
/// These two count from 0 within the sequence.
inline Value query() { return Value("query"); }
inline Value key() { return Value("key"); }

/// An element of `AttentionInputs::score_tensors[tensor]`. A negative index counts from the end.
inline Value load(int tensor, std::vector<Value> indices) {
  return Value("load " + std::to_string(tensor), std::move(indices));
}

inline Value operator+(const Value& a, const Value& b) { return Value("add", {a, b}); }
inline Value operator-(const Value& a, const Value& b) { return Value("sub", {a, b}); }
inline Value operator*(const Value& a, const Value& b) { return Value("mul", {a, b}); }
/// Always gives a float.
inline Value operator/(const Value& a, const Value& b) { return Value("div", {a, b}); }
inline Value floor_divide(const Value& a, const Value& b) { return Value("floor_divide", {a, b}); }
/// Has the sign of `b`.
inline Value operator%(const Value& a, const Value& b) { return Value("remainder", {a, b}); }
inline Value operator<(const Value& a, const Value& b) { return Value("lt", {a, b}); }
inline Value operator<=(const Value& a, const Value& b) { return Value("le", {a, b}); }
inline Value operator>(const Value& a, const Value& b) { return b < a; }
inline Value operator>=(const Value& a, const Value& b) { return b <= a; }
inline Value operator==(const Value& a, const Value& b) { return Value("eq", {a, b}); }
inline Value operator!=(const Value& a, const Value& b) { return Value("ne", {a, b}); }
inline Value operator&(const Value& a, const Value& b) { return Value("bitwise_and", {a, b}); }
inline Value operator|(const Value& a, const Value& b) { return Value("bitwise_or", {a, b}); }
inline Value abs(const Value& a) { return Value("abs", {a}); }
inline Value exp(const Value& a) { return Value("exp", {a}); }
inline Value log(const Value& a) { return Value("log", {a}); }
inline Value tanh(const Value& a) { return Value("tanh", {a}); }
inline Value where(const Value& condition, const Value& a, const Value& b) {
  return Value("where", {condition, a, b});
}
inline Value clamp(const Value& a, const Value& low, const Value& high) {
  return Value("minimum", {Value("maximum", {a, low}), high});
}

}  // namespace mod
}  // namespace rapt
