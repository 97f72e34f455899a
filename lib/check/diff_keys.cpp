#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/check/diff.h"

namespace lfm {
namespace {

using Flat = std::map<std::string, const Json*>;

void flatten(const Json& value, const std::string& key, Flat& out) {
  if (!value.is_object() || (value.empty() && !key.empty())) {
    out[key] = &value;
    return;
  }
  for (const auto& item : value.items()) flatten(item.value(), key.empty() ? item.key() : key + "." + item.key(), out);
}

/// 1e6 equals 1000000, and NaN equals NaN.
bool same(const Json& a, const Json& b) {
  const auto is_nan = [](const Json& value) { return value.is_number_float() && std::isnan(value.get<double>()); };
  return a == b || (is_nan(a) && is_nan(b));
}

/// The last part of a key, under the name that transformers uses today.
std::string leaf_of(const std::string& key) {
  if (key.ends_with("rope_scaling.type")) return "rope_type";
  const std::string leaf = key.substr(key.rfind('.') + 1);
  return leaf == "torch_dtype" ? "dtype" : leaf == "tie_embedding" ? "tie_word_embeddings" : leaf;
}

std::string text_of(const Json& value) {
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return dump_json({{"__float__", std::isnan(value.get<double>()) ? "NaN" : value > 0 ? "Infinity" : "-Infinity"}});
  }
  return dump_json(value);
}

}  // namespace

std::string_view name_of(Change change) {
  constexpr std::array kNames = {"added", "removed", "changed", "moved"};
  return kNames.at(static_cast<size_t>(change));
}

std::vector<KeyChange> diff_keys(const Json& before, const Json& after) {
  Flat old_keys, new_keys;
  flatten(before, "", old_keys);
  flatten(after, "", new_keys);

  std::vector<KeyChange> changes;
  std::map<std::string, std::pair<Flat, Flat>> unmatched;  // By leaf: gone, and new.
  for (const auto& [key, value] : old_keys) {
    const auto found = new_keys.find(key);
    if (found == new_keys.end()) {
      unmatched[leaf_of(key)].first[key] = value;
    } else if (!same(*value, *found->second)) {
      changes.push_back({Change::Changed, key, {}, text_of(*value), text_of(*found->second)});
    }
  }
  for (const auto& [key, value] : new_keys) {
    if (!old_keys.contains(key)) unmatched[leaf_of(key)].second[key] = value;
  }

  for (auto& entry : unmatched) {
    auto& [gone, fresh] = entry.second;
    const bool only_pair = gone.size() == 1 && fresh.size() == 1;
    for (const auto& old : gone) {
      // Among several candidates, only an equal value makes a move.
      const auto target =
          std::ranges::find_if(fresh, [&](const auto& other) { return only_pair || same(*old.second, *other.second); });
      if (target == fresh.end()) {
        changes.push_back({Change::Removed, old.first, {}, text_of(*old.second), {}});
      } else {
        const Json& value = same(*old.second, *target->second) ? *old.second : *target->second;
        changes.push_back({Change::Moved, old.first, target->first, text_of(*old.second), text_of(value)});
        fresh.erase(target);
      }
    }
    for (const auto& [key, value] : fresh) changes.push_back({Change::Added, key, {}, {}, text_of(*value)});
  }
  std::ranges::sort(changes, {}, &KeyChange::key);
  return changes;
}

}  // namespace lfm
