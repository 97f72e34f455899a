#include "lib/plan/recipe.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <charconv>
#include <filesystem>
#include <iterator>
#include <sstream>

#include "formats/error.h"
#include "formats/json.h"

namespace lfm {
namespace {

using Words = std::vector<std::string>;

/// Thrown inside a line, and given the file and the line's text further up.
struct BadLine : std::runtime_error {
  using std::runtime_error::runtime_error;
};

Words split(std::string text, char also_separator = ' ') {
  std::ranges::replace(text, also_separator, ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

template <class T>
T number(std::string_view word) {
  T value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size() || !(value >= 0 && value <= 1'000'000)) {
    throw BadLine(fmt::format("'{}' is not a number that fits here", word));
  }
  return value;
}

Condition parse_condition(std::span<const std::string> words) {
  using Kind = Condition::Kind;
  if (words.size() == 1 && words[0] == "spread") return {Kind::Spread};
  if (words.size() == 2 && words[0] == "first") {
    const Words parts = split(words[1], '/');
    if (parts.size() == 1) return {Kind::First, {number<int64_t>(parts[0])}};
    if (parts.size() == 2 && number<int64_t>(parts[1]) > 0)
      return {Kind::FirstShare, {number<int64_t>(parts[0]), number<int64_t>(parts[1])}};
  }
  if (words.size() >= 2 && (words[0] == "layers" || words[0] == "layer")) {
    Condition condition{Kind::Layers};
    for (const std::string& word : words.subspan(1)) {
      const size_t dash = word.find('-');
      const auto first = number<int64_t>(word.substr(0, dash)), last = number<int64_t>(word.substr(dash + 1));
      if (last < first) throw BadLine("the range " + word + " runs backwards");
      condition.numbers.insert(condition.numbers.end(), {first, last});
    }
    return condition;
  }
  if (words.size() == 3 && (words[1] == ">=" || words[1] == "=")) {
    const auto figure = words[0] == "gqa"           ? &Place::gqa
                        : words[0] == "experts"     ? &Place::experts
                        : words[0] == "layer_count" ? &Place::layer_count
                                                    : nullptr;
    if (figure != nullptr) return {words[1] == "=" ? Kind::Equal : Kind::AtLeast, {number<int64_t>(words[2])}, figure};
  }
  throw BadLine("the condition is not one of layers, first, spread, gqa, experts or layer_count in its right form");
}

void parse_type(const std::string& word, Rule& rule) {
  if (word == "source" || word == "16bit") {
    rule.choice = word == "source" ? Rule::Choice::Source : Rule::Choice::SixteenBits;
    return;
  }
  const size_t slash = word.find('/');
  const std::optional<Type> type = type_named(word.substr(0, slash));
  if (!type || !can_encode(*type)) throw BadLine(word + " is not a type that lfmtool writes");
  rule.encoding.type = *type;
  if (slash == std::string::npos) return;
  const auto reach = rule.encoding.reach = number<float>(word.substr(slash + 1));
  const float most = *type == Type::Q8_0 ? 127.5F : *type == Type::Q4_0 ? 7 : 0;
  if (reach < 1 || reach > most) throw BadLine("a divisor runs from 1 to 127.5 after q8_0, and from 1 to 7 after q4_0");
}

/// "SELECTOR, ... = TYPE [if CONDITION [and CONDITION]...]"
void add_rules(const std::string& selectors, const std::string& value, std::vector<Rule>& rules) {
  const Words words = split(value, ',');
  if (words.empty() || (words.size() > 1 && words[1] != "if"))
    throw BadLine("a rule gives a type, then perhaps `if` and a condition");
  Rule rule;
  parse_type(words[0], rule);
  for (auto start = words.begin() + 1; start != words.end();) {
    const auto end = std::find(start + 1, words.end(), "and");
    rule.conditions.push_back(parse_condition({start + 1, end}));
    start = end;
  }
  const Words names = split(selectors, ',');
  if (names.empty()) throw BadLine("the rule has no selector");
  for (const std::string& selector : names) {
    rule.selector = selector;
    rules.push_back(rule);
  }
}

void set_option(const std::string& key, const std::string& value, Recipe& recipe) {
  if (key == "name") {
    recipe.name = value;
  } else if (key == "file_type") {
    recipe.file_type = number<uint32_t>(value);
  } else if (key == "own_head" && (value == "true" || value == "false")) {
    recipe.own_head = value == "true";
  } else if (key == "default" && recipe.rules.empty() && split(value).size() == 1) {
    add_rules("*", value, recipe.rules);
  } else if (key == "base" && recipe.rules.empty()) {
    Recipe base;
    try {
      base = preset(value);
    } catch (const Error&) {
      throw BadLine(value + " is not a preset");
    }
    recipe.rules = base.rules;
    recipe.own_head = base.own_head;
    recipe.file_type = base.file_type;
  } else {
    throw BadLine("[recipe] takes name, file_type, own_head (true or false), and one base or default");
  }
}

}  // namespace

bool Condition::holds(const Place& place) const {
  const int64_t index = place.index, count = place.count;
  switch (kind) {
    case Kind::Layers:
      for (size_t i = 0; i < numbers.size(); i += 2) {
        if (place.layer >= numbers[i] && place.layer <= numbers[i + 1]) return true;
      }
      return false;
    case Kind::First:
      return index < numbers[0];
    case Kind::FirstShare:
      return index < count * numbers[0] / numbers[1];
    case Kind::Spread:
      return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
    case Kind::AtLeast:
      return place.*figure >= numbers[0];
    case Kind::Equal:
      return place.*figure == numbers[0];
  }
  return false;
}

Recipe parse_recipe(std::string_view text, const std::string& where) {
  namespace options = boost::program_options;
  const std::string fix = "See docs/recipes.md for the form";
  Recipe recipe{.name = std::filesystem::path(where).stem(), .where = where, .text = std::string(without_bom(text))};
  std::string lines = recipe.text;
  std::ranges::replace(lines, ';', '#');  // INI files use either for comments.
  std::ranges::replace(lines, '\r', '\n');
  std::istringstream stream(lines);
  std::vector<options::option> entries;
  try {
    entries = options::parse_config_file(stream, options::options_description(), true).options;
  } catch (const options::invalid_config_file_syntax& error) {
    // Its what() never returns for a line that holds one of Boost's own placeholders.
    throw Error(where, fmt::format("this is not an INI file in UTF-8, as the line '{:.120}' shows", error.tokens()),
                fix);
  }
  // The other options win over the base's, wherever they stand.
  std::stable_partition(entries.begin(), entries.end(),
                        [](const options::option& entry) { return entry.string_key == "recipe.base"; });
  std::vector<Rule> rules;
  for (const options::option& entry : entries) {
    const size_t dot = entry.string_key.find('.');
    const std::string section = entry.string_key.substr(0, dot), key = entry.string_key.substr(dot + 1);
    try {
      if (section == "recipe") {
        set_option(key, entry.value.at(0), recipe);
      } else if (section == "types") {
        add_rules(key, entry.value.at(0), rules);
      } else {
        throw BadLine("it stands under neither [recipe] nor [types]");
      }
    } catch (const BadLine& error) {
      throw Error(where, fmt::format("in the line '{} = {}', {}", key, entry.value.at(0), error.what()), fix);
    }
  }
  if (recipe.rules.empty()) throw Error(where, "[recipe] has neither a base nor a default", fix);
  recipe.rules.append_range(rules);
  return recipe;
}

}  // namespace lfm
