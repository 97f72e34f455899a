// Settings from and to a transformers `config.json`.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "formats/json.h"
#include "lib/model/model.h"

namespace lfm {

/// Typed access to a config that remembers which keys were asked for. A dot in a key steps into an object.
class ConfigReader {
 public:
  ConfigReader(const Json& config, std::string where, Findings& findings)
      : config_(config), where_(std::move(where)), findings_(findings) {}

  /// Nothing for a key that is absent or null. Throws for a value of another type.
  /// T is bool, int64_t, double, std::string, or a vector of int64_t or of std::string.
  template <class T>
  std::optional<T> get(std::string_view key);
  const Json* find(std::string_view key);
  bool is_null(std::string_view key);
  bool was_read(std::string_view key) const { return read_.contains(key); }

  /// `problem` continues a sentence that starts with the key.
  [[noreturn]] void refuse(std::string_view key, const std::string& problem) const;
  /// `owner` says whose key it is not.
  void report_unknown(std::string_view key, std::string_view owner);
  void report_conflict(std::string_view winner, std::string_view loser);

 private:
  const Json& config_;
  std::string where_;
  Findings& findings_;
  std::set<std::string, std::less<>> read_;
};

/// The language model's config as transformers would save it alone, out of a wrapper's or another library's.
Json language_config(const Json& config, const std::string& where);

/// transformers' config for one that the `mamba_ssm` package saved.
Json config_from_mamba_ssm(const Json& original, ConfigReader& config);

/// Reads `layer_types`, in which `other_name` is the family's other mixer. False if it is absent.
bool read_layer_types(ConfigReader& config, std::string_view other_name, Mixer other, Settings& settings);
void write_layer_types(const Settings& settings, std::string_view other_name, Json& config);

/// Fills in the model's family, settings and origins. Throws where it cannot go on.
void read_config(const Json& config, const std::string& where, Purpose purpose, Model& model, Findings& findings);

/// A config from which transformers builds this model.
Json write_config(const Model& model);

/// As the text of a file, with infinities spelt as Python spells them.
std::string dump_config(const Json& config);

}  // namespace lfm
