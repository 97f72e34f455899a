// The typed key-value pairs at the head of a GGUF file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "formats/json.h"

namespace lfm {

/// The alternatives stand in the order of GGUF's type ids. Nested arrays are refused, as llama.cpp refuses them.
using GgufArray = std::variant<std::vector<uint8_t>, std::vector<int8_t>, std::vector<uint16_t>, std::vector<int16_t>,
                               std::vector<uint32_t>, std::vector<int32_t>, std::vector<float>, std::vector<bool>,
                               std::vector<std::string>, std::monostate, std::vector<uint64_t>, std::vector<int64_t>,
                               std::vector<double>>;
using GgufValue = std::variant<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, float, bool, std::string,
                               GgufArray, uint64_t, int64_t, double>;

/// "u32", "string", "i32[]" and so on.
std::string type_name(const GgufValue& value);
Json to_json(const GgufValue& value);

/// Keys keep their order. A getter gives nothing for an absent key, and throws for a value of another kind.
class GgufMetadata {
 public:
  using Entry = std::pair<std::string, GgufValue>;

  /// `where` names the file in messages.
  explicit GgufMetadata(std::string where) : where_(std::move(where)) {}
  GgufMetadata() = default;

  const std::string& where() const { return where_; }
  const std::vector<Entry>& entries() const { return entries_; }
  const GgufValue* find(std::string_view key) const;

  /// Replaces the value in place, or appends the key.
  void set(std::string key, GgufValue value);
  /// Appends a key that is known to be new.
  void append(std::string key, GgufValue value) { entries_.emplace_back(std::move(key), std::move(value)); }
  bool erase(std::string_view key);

  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<double> real(std::string_view key) const;
  std::optional<bool> boolean(std::string_view key) const;
  std::optional<std::string> string(std::string_view key) const;
  /// An array of any integer type, or a single integer as an array of one.
  std::optional<std::vector<int64_t>> integers(std::string_view key) const;
  const std::vector<std::string>* strings(std::string_view key) const;

 private:
  [[noreturn]] void wrong_kind(std::string_view key, std::string_view wanted) const;

  std::string where_;
  std::vector<Entry> entries_;
};

}  // namespace lfm
