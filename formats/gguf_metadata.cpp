#include "formats/gguf_metadata.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "formats/error.h"

namespace lfm {
namespace {

template <class T>
constexpr bool kIsInteger = std::is_integral_v<T> && !std::is_same_v<T, bool>;
template <class T>
constexpr bool kIsIntegerArray = false;
template <class T>
constexpr bool kIsIntegerArray<std::vector<T>> = kIsInteger<T>;

struct AsJson {
  Json operator()(const GgufArray& array) const { return std::visit(*this, array); }
  Json operator()(std::monostate /*none*/) const { return nullptr; }
  Json operator()(const auto& value) const { return value; }
};

struct AsIntegers {
  using Result = std::optional<std::vector<int64_t>>;
  Result operator()(const GgufArray& array) const { return std::visit(*this, array); }
  template <class T>
  Result operator()(const T& value) const {
    if constexpr (kIsInteger<T>) return std::vector{static_cast<int64_t>(value)};
    if constexpr (kIsIntegerArray<T>) return std::vector<int64_t>(value.begin(), value.end());
    return std::nullopt;
  }
};

}  // namespace

std::string type_name(const GgufValue& value) {
  static constexpr std::array kNames = {"u8",   "i8",     "u16",   "i16", "u32", "i32", "f32",
                                        "bool", "string", "array", "u64", "i64", "f64"};
  if (const auto* array = std::get_if<GgufArray>(&value)) return std::string(kNames.at(array->index())) + "[]";
  return kNames.at(value.index());
}

Json to_json(const GgufValue& value) { return std::visit(AsJson{}, value); }

const GgufValue* GgufMetadata::find(std::string_view key) const {
  const auto found = std::ranges::find(entries_, key, &Entry::first);
  return found == entries_.end() ? nullptr : &found->second;
}

void GgufMetadata::set(std::string key, GgufValue value) {
  const auto found = std::ranges::find(entries_, key, &Entry::first);
  if (found == entries_.end()) return append(std::move(key), std::move(value));
  found->second = std::move(value);
}

bool GgufMetadata::erase(std::string_view key) {
  return std::erase_if(entries_, [&](const Entry& entry) { return entry.first == key; }) > 0;
}

void GgufMetadata::wrong_kind(std::string_view key, std::string_view wanted) const {
  throw Error(where_, fmt::format("the key {} is {}, not {}", key, type_name(*find(key)), wanted),
              "Convert the model again");
}

std::optional<std::vector<int64_t>> GgufMetadata::integers(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return std::nullopt;
  auto result = std::visit(AsIntegers{}, *value);
  if (!result) wrong_kind(key, "an integer");
  return result;
}

std::optional<int64_t> GgufMetadata::integer(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (std::holds_alternative<GgufArray>(*value)) wrong_kind(key, "one number");
  return integers(key)->front();
}

std::optional<double> GgufMetadata::real(std::string_view key) const {
  const GgufValue* value = find(key);
  if (const auto* single = std::get_if<float>(value)) return *single;
  if (const auto* wide = std::get_if<double>(value)) return *wide;
  return integer(key);
}

std::optional<bool> GgufMetadata::boolean(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!std::holds_alternative<bool>(*value)) wrong_kind(key, "a bool");
  return std::get<bool>(*value);
}

std::optional<std::string> GgufMetadata::string(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!std::holds_alternative<std::string>(*value)) wrong_kind(key, "a string");
  return std::get<std::string>(*value);
}

const std::vector<std::string>* GgufMetadata::strings(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return nullptr;
  const auto* result = std::get_if<std::vector<std::string>>(std::get_if<GgufArray>(value));
  if (result == nullptr) wrong_kind(key, "an array of strings");
  return result;
}

}  // namespace lfm
