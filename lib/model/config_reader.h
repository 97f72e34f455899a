// Reads the JSON configs of transformers and its kin: a model's, a processor's or an adapter's.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "formats/json.h"
#include "lib/model/findings.h"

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
  /// Throws if the key has any other value than `only`.
  void require_value(std::string_view key, const Json& only);
  /// `owner` says whose key it is not.
  void report_unknown(std::string_view key, std::string_view owner);
  void report_conflict(std::string_view winner, std::string_view loser);

 private:
  const Json& config_;
  std::string where_;
  Findings& findings_;
  std::set<std::string, std::less<>> read_;
};

/// Whether transformers may save this key in the config of any model or tower, where it leaves the arithmetic alone.
bool is_inert_key(std::string_view key);

/// The shortest decimal that gives this float: 1e-05, and not 9.999999747378752e-06.
double as_written(float value);

}  // namespace lfm
