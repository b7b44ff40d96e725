// <rapt/score.hpp>: flattens a graph of values into instructions.
#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include <rapt/score.hpp>

#include "core/check.hpp"

namespace rapt {

bool ScoreMod::operator==(const ScoreMod& other) const {
  const auto bits = [](double number) { return std::bit_cast<std::uint64_t>(number); };
  return code == other.code && std::ranges::equal(numbers, other.numbers, {}, bits, bits);
}

namespace mod {

struct Value::Node {
  std::string name;
  std::vector<Value> operands;
  std::optional<double> number;
};

Value::Value(int number) : node_(std::make_shared<Node>(Node{"int", {}, number})) {}

Value::Value(std::int64_t number)
    : node_(std::make_shared<Node>(Node{"long", {}, static_cast<double>(number)})) {}

Value::Value(double number) : node_(std::make_shared<Node>(Node{"float", {}, number})) {}

Value::Value(std::string name, std::vector<Value> operands)
    : node_(std::make_shared<Node>(Node{std::move(name), std::move(operands), {}})) {}

ScoreMod compile(const Value& result) {
  ScoreMod mod;
  std::map<const Value::Node*, std::size_t> places;
  const auto place = [&](auto& self, const Value::Node* node) -> std::size_t {
    if (places.contains(node)) return places[node];
    std::string instruction = node->name;
    for (const Value& operand : node->operands) {
      instruction += ' ' + std::to_string(self(self, operand.node_.get()));
    }
    mod.code += (places.empty() ? "" : ";") + instruction;
    if (node->number) mod.numbers.push_back(*node->number);
    return places.emplace(node, places.size()).first->second;
  };
  place(place, result.node_.get());
  return mod;
}

}  // namespace mod
}  // namespace rapt
