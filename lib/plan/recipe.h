// Rules that give each matrix a type. Presets and users' files are the same INI text; docs/recipes.md has its form.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "quant/codec.h"

namespace lfm {

/// What a condition may ask about a tensor and its model.
struct Place {
  int64_t layer;
  int64_t index, count;  ///< Among the layers in which the rule's selector matches.
  int64_t gqa, experts, layer_count;
};

struct Condition {
  enum class Kind { Layers, First, FirstShare, Spread, AtLeast, Equal };

  Kind kind;
  /// Pairs of first and last layer; or a count; or a numerator and a denominator; or what `figure` is compared with.
  std::vector<int64_t> numbers;
  int64_t Place::* figure = nullptr;

  bool holds(const Place& place) const;
};

struct Rule {
  enum class Choice { Fixed, Source, SixteenBits };

  std::string selector;
  Choice choice = Choice::Fixed;
  Encoding encoding;
  std::vector<Condition> conditions;
};

struct Recipe {
  std::string name, where, text;
  std::optional<uint32_t> file_type;  ///< GGUF's label for the mix.
  bool own_head = false;              ///< A tied model gets a separate copy of its embedding as the head.
  bool is_preset = false;
  /// The last rule that applies wins. The first applies to everything.
  std::vector<Rule> rules;
};

Recipe parse_recipe(std::string_view text, const std::string& where);

/// Ignores letter case. Throws for an unknown name.
Recipe preset(std::string_view name);
std::vector<std::string> preset_names();

}  // namespace lfm
