#include "lib/ledger/ledger.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

namespace lfm {
namespace {

bool in_language_model(Part part) { return part <= Part::Projections; }

/// Keeps the first reason.
void add(Figure& sum, const Figure& term) {
  if (sum.value) sum = term.value ? Figure{*sum.value + *term.value, {}} : term;
}

std::string role_name(const Item& item) {
  if (item.part != Part::RoutedExperts && item.part != Part::DenseFfn) return std::string(label_of(item.part));
  const std::string prefix = item.part == Part::DenseFfn ? "FFN " : "expert ";
  if (item.job == Job::Other) return prefix + "other";
  return prefix + (item.job == Job::Down ? "down" : "gate, up");
}

std::vector<RoleEntry> sum_roles(const Inventory& inventory) {
  std::map<std::pair<Part, std::string>, RoleEntry> sums;
  for (const Item& item : inventory.items) {
    if (item.part == Part::NotParameters) continue;
    const std::string name = role_name(item);
    RoleEntry& role = sums.try_emplace({item.part, name}, RoleEntry{name, item.part}).first->second;
    role.parameters =
        role.parameters && item.parameters ? std::optional(*role.parameters + *item.parameters) : std::nullopt;
    role.bytes += item.bytes;
    role.formats.insert(item.format);
  }
  std::vector<RoleEntry> roles;
  roles.reserve(sums.size());
  for (auto& entry : sums) roles.push_back(std::move(entry.second));
  return roles;
}

void enter(Ledger& ledger, const Item& item) {
  const Figure parameters =
      item.parameters ? Figure{item.parameters, {}} : Figure{{}, item.tensor.name + " is packed in an unfamiliar way"};
  ledger.tensor_bytes += item.bytes;
  ledger.stored_elements += item.elements + item.overhead_elements;
  ledger.overhead_elements += item.overhead_elements;
  ledger.overhead_bytes += item.overhead_bytes;
  PartEntry& stored = ledger.parts.at(static_cast<size_t>(item.part));
  stored.bytes += item.bytes;
  add(stored.parameters, parameters);
  if (item.part != Part::NotParameters) add(ledger.total, parameters);

  if (item.part == Part::Unclassified) {
    const Figure unknown{{}, item.tensor.name + " is unclassified"};
    for (Figure* figure : {&ledger.language, &stored.active, &stored.active_bytes}) add(*figure, unknown);
  }
  if (!in_language_model(item.part)) return;
  add(ledger.language, parameters);

  const bool head = item.job == Job::Tokens && ledger.inventory.tied_head;
  if (item.part == Part::Embedding && !head) return;
  const auto used = [&](Figure whole) {
    if (!item.layer || (item.part != Part::RoutedExperts && item.part != Part::DenseFfn) || !whole.value) return whole;
    const LayerEntry& layer = ledger.layers[*item.layer];
    if (!layer.active_unknown.empty() && (item.part == Part::RoutedExperts || !layer.experts))
      return Figure{{}, layer.active_unknown};
    if (item.part == Part::RoutedExperts && layer.experts)
      *whole.value = *whole.value / *layer.experts * *layer.experts_per_token;
    return whole;
  };
  PartEntry& active = ledger.parts.at(static_cast<size_t>(head ? Part::Head : item.part));
  add(active.active, used(parameters));
  add(active.active_bytes, used({item.bytes, {}}));
}

std::string why_no_cache(const Ledger& ledger, const Hints& hints) {
  const std::string architecture = hints.text({"architectures"}, 0).value_or("");
  if (!hints.flag({"attention.causal"}).value_or(true) || ledger.family.contains("bert") || hints.gives_embeddings() ||
      architecture.ends_with("MaskedLM") || architecture.contains("Bidirectional")) {
    return "an encoder keeps no cache";
  }
  if (!ledger.inventory.incomplete.empty()) return ledger.inventory.incomplete;
  for (const LayerEntry& layer : ledger.layers) {
    if (!layer.cache_unknown.empty()) return layer.cache_unknown;
  }
  return {};
}

Ledger total_up(Inventory inventory, const Hints& hints) {
  Ledger ledger{.family = hints.family(), .inventory = std::move(inventory)};
  ledger.layers = map_layers(ledger.inventory, hints);
  ledger.trained_context = trained_context(hints);
  ledger.cache_unknown = why_no_cache(ledger, hints);
  ledger.roles = sum_roles(ledger.inventory);

  const Figure zero{0, {}};
  ledger.total = ledger.language = zero;
  ledger.parts.fill({0, zero, zero, zero});
  for (const Item& item : ledger.inventory.items) enter(ledger, item);

  ledger.active = ledger.active_without_head = ledger.weight_bytes_per_token =
      Figure::unless(ledger.inventory.incomplete, 0);
  for (const PartEntry& part : ledger.parts) {
    add(ledger.active, part.active);
    add(ledger.weight_bytes_per_token, part.active_bytes);
    if (&part != &ledger[Part::Head]) add(ledger.active_without_head, part.active);
  }
  return ledger;
}

/// Reads "24B", "1.7b" or "135M".
std::optional<int64_t> parse_count(std::string_view word) {
  double number = 0;
  const char* end = word.data() + word.size();
  const char* unit = std::from_chars(word.data(), end, number, std::chars_format::fixed).ptr;
  if (unit + 1 != end || !(number > 0 && number < 1e4)) return std::nullopt;
  const size_t power = std::string_view("MBT").find(static_cast<char>(std::toupper(static_cast<unsigned char>(*unit))));
  if (power == std::string_view::npos) return std::nullopt;
  return std::llround(number * 1e6 * std::pow(1000.0, static_cast<double>(power)));
}

}  // namespace

std::optional<double> bits_per_weight(int64_t bytes, std::optional<int64_t> parameters) {
  if (!(parameters > 0)) return std::nullopt;
  return 8 * static_cast<double>(bytes) / static_cast<double>(*parameters);
}

std::vector<Part> Ledger::present_parts() const {
  std::vector<Part> present;
  for (size_t i = 0; i < kPartCount; ++i) {
    if (parts.at(i).bytes > 0 || parts.at(i).active_bytes.value > 0) present.push_back(static_cast<Part>(i));
  }
  return present;
}

std::optional<double> Ledger::bits() const {
  return bits_per_weight(tensor_bytes - (*this)[Part::NotParameters].bytes, total.value);
}

std::optional<double> Ledger::speed_ceiling(double gigabytes_per_second) const {
  if (!(weight_bytes_per_token.value > 0)) return std::nullopt;
  return gigabytes_per_second * 1e9 / static_cast<double>(*weight_bytes_per_token.value);
}

Ledger make_ledger(std::span<const Tensor> tensors, const Hints& hints) {
  return total_up(take_inventory(tensors, hints), hints);
}

Ledger with_uniform_type(const Ledger& ledger, const Hints& hints, Type type) {
  Inventory inventory = ledger.inventory;
  for (Item& item : inventory.items) {
    const bool matrix = item.tensor.shape.size() > 1 && item.job != Job::Taps && item.job != Job::Decay &&
                        !item.module.ends_with("bias");
    if (!matrix || !item.parameters || item.part == Part::Small || !in_language_model(item.part)) continue;
    item.elements = *item.parameters;
    item.bytes = static_cast<int64_t>(bytes_for(type, *item.parameters));
    item.overhead_elements = item.overhead_bytes = 0;
    item.format = name_of(type);
  }
  return total_up(std::move(inventory), hints);
}

std::optional<SizeClaim> size_claim(std::string_view name) {
  name.remove_prefix(name.rfind('/') + 1);
  if (name.ends_with(".gguf") || name.ends_with(".lfm")) name = name.substr(0, name.rfind('.'));
  std::optional<SizeClaim> claim;
  for (size_t at = 0, end = 0; at < name.size(); at = end + 1) {
    end = std::min(name.find_first_of("-_ ", at), name.size());
    const std::string_view word = name.substr(at, end - at);
    if (claim) {
      if (word.starts_with('A') || word.starts_with('a')) claim->active = parse_count(word.substr(1));
      if (claim->active) claim->text += "-" + std::string(word);
      break;
    }
    if (const std::optional<int64_t> total = parse_count(word)) claim = SizeClaim{std::string(word), *total, {}};
  }
  return claim;
}

}  // namespace lfm
