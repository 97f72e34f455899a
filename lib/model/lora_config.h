// The options of a PEFT adapter that decide how it is merged.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/json.h"

struct pcre2_real_code_8;

namespace lfm {

class LoraConfig {
 public:
  /// Throws, naming the option, for an adapter that is more than a sum of the base and its own tensors.
  LoraConfig(const Json& config, const std::string& where);

  /// `target` is a module's name in transformers, or a parameter's where the adapter targets that.
  int64_t rank(const std::string& target) const;
  float scale(const std::string& target) const;
  /// Whether the adapter trains its own copy of `module`.
  bool saves(const std::string& module) const;
  /// The rows of `module` that were trained one by one.
  std::vector<int64_t> trained_tokens(const std::string& module) const;
  bool keeps_head_tied() const { return keeps_head_tied_; }
  bool uses_dora() const { return uses_dora_; }
  bool targets_parameter(const std::string& name) const;
  /// The option by which PEFT leaves `module` of `layer` as it is, if there is one.
  std::optional<std::string> option_that_skips(const std::string& module, int64_t layer) const;

 private:
  using Pattern = std::shared_ptr<pcre2_real_code_8>;

  /// Modules, by one regular expression or by the ends of their names.
  struct Selection {
    Pattern pattern;
    std::vector<std::string> endings;

    bool empty() const { return pattern == nullptr && endings.empty(); }
    bool holds(const std::string& module) const;
  };

  /// A number, and the exceptions to it by regular expression. The first that matches wins.
  struct Patterned {
    double usual;
    std::vector<std::pair<Pattern, double>> exceptions;

    double of(const std::string& target) const;
  };

  Patterned rank_, alpha_;
  bool rank_stabilized_, keeps_head_tied_, uses_dora_;
  Selection targets_, excluded_, parameters_, saved_;
  std::vector<int64_t> layers_;
  std::map<std::string, std::vector<int64_t>> tokens_;  ///< By the end of the module's name.
};

}  // namespace lfm
