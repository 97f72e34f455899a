#include "tools/inspect_report.h"
#include "tools/json_values.h"

namespace lfm::cli {
namespace {

/// A report in which each figure has a basis, and each null a reason. Both are keyed by the figure's dotted path.
class Figures {
 public:
  Json report, basis = Json::object(), reasons = Json::object();

  void add(const std::string& path, const char* how, Json value, const std::string& reason = {}) {
    if (value.is_null()) reasons[path] = reason;
    basis[path] = how;
    const size_t dot = path.find('.');
    (dot == std::string::npos ? report[path] : report[path.substr(0, dot)][path.substr(dot + 1)]) = std::move(value);
  }
  void add_figure(const std::string& path, const char* how, const Figure& figure) {
    add(path, how, or_null(figure.value), figure.reason);
  }
};

constexpr const char* kReasoned = "reasoned";

void add_weights(Figures& out, const Inspection& inspection) {
  const Ledger& ledger = inspection.ledger;
  const char* counted = inspection.planned_type.empty() ? "measured" : kReasoned;
  out.add("tensor_count", counted, ledger.inventory.tensor_count);
  out.add("tensor_bytes", counted, ledger.tensor_bytes);
  out.add_figure("parameters.total", counted, ledger.total);
  out.add_figure("parameters.active", kReasoned, ledger.active);
  out.add_figure("parameters.active_without_head", kReasoned, ledger.active_without_head);
  out.add_figure("parameters.language_model", counted, ledger.language);
  for (const Part part : {Part::RoutedExperts, Part::Vision, Part::Audio, Part::Prediction, Part::Unclassified}) {
    out.add_figure("parameters." + std::string(key_of(part)), counted, ledger[part].parameters);
  }
  out.add("storage.elements", counted, ledger.stored_elements);
  out.add("storage.overhead_elements", counted, ledger.overhead_elements);
  out.add("storage.overhead_bytes", counted, ledger.overhead_bytes);
  out.add("bits_per_weight", kReasoned, or_null(ledger.bits()), "the parameters cannot be counted");
  out.add_figure("weight_bytes_per_token", kReasoned, ledger.weight_bytes_per_token);
  if (inspection.bandwidth) {
    out.add("tokens_per_second_ceiling", kReasoned, or_null(ledger.speed_ceiling(*inspection.bandwidth)),
            ledger.weight_bytes_per_token.reason);
  }
  if (const std::optional<SizeClaim>& claim = inspection.claim) {
    out.add("claim", "reported", {{"text", claim->text}, {"total", claim->total}, {"active", or_null(claim->active)}});
  }
}

void add_cache(Figures& out, const Inspection& inspection) {
  const CacheOptions& options = inspection.cache_options;
  const std::optional<CacheLedger>& cache = inspection.cache;
  const std::string& reason = inspection.ledger.cache_unknown;
  out.report["cache"] = {{"context", options.context}, {"batch", options.batch}, {"kv_type", name_of(options.kv_type)}};
  const auto add = [&](const std::string& key, int64_t CacheLedger::* field) {
    out.add("cache." + key, kReasoned, cache ? Json((*cache).*field) : Json(), reason);
  };
  add("bytes_per_token", &CacheLedger::bytes_per_token);
  add("fixed_bytes", &CacheLedger::fixed_bytes);
  add("total_bytes", &CacheLedger::total_bytes);
  add("kv_bytes", &CacheLedger::kv_bytes);
  add("window_bytes", &CacheLedger::window_bytes);
  add("conv_state_bytes", &CacheLedger::conv_state_bytes);
  add("recurrent_state_bytes", &CacheLedger::recurrent_state_bytes);
  add("fully_allocated_bytes", &CacheLedger::fully_allocated_bytes);
  out.add("cache.all_attention_bytes", kReasoned, cache ? or_null(cache->all_attention_bytes) : Json(),
          cache ? "the model has no attention to repeat" : reason);
}

void add_tables(Json& report, const Ledger& ledger) {
  report["tied_head"] = ledger.inventory.tied_head;
  for (const char* key : {"parts", "roles", "layers", "unclassified"}) report[key] = Json::array();
  for (const Part part : ledger.present_parts()) {
    const PartEntry& entry = ledger[part];
    report["parts"].push_back({{"part", key_of(part)},
                               {"label", label_of(part)},
                               {"parameters", or_null(entry.parameters.value)},
                               {"bytes", entry.bytes},
                               {"active", or_null(entry.active.value)},
                               {"active_bytes", or_null(entry.active_bytes.value)}});
  }
  for (const RoleEntry& role : ledger.roles) {
    report["roles"].push_back({{"role", role.name},
                               {"parameters", or_null(role.parameters)},
                               {"bytes", role.bytes},
                               {"bits_per_weight", or_null(bits_per_weight(role.bytes, role.parameters))},
                               {"formats", role.formats}});
  }
  for (const LayerEntry& layer : ledger.layers) {
    const auto cached = [&](int64_t value) { return layer.cache_unknown.empty() ? Json(value) : Json(); };
    report["layers"].push_back({{"mixer", layer.mixer},
                                {"feed_forward", layer.feed_forward},
                                {"parameters", or_null(layer.parameters)},
                                {"mixer_parameters", or_null(layer.mixer_parameters)},
                                {"feed_forward_parameters", or_null(layer.feed_forward_parameters)},
                                {"experts", or_null(layer.experts)},
                                {"experts_per_token", or_null(layer.experts_per_token)},
                                {"kv_values_per_token", cached(layer.kv_values)},
                                {"window", or_null(layer.window)},
                                {"state_bytes", cached(layer.conv_state_bytes + layer.recurrent_state_bytes)}});
  }
  for (const Item& item : ledger.inventory.items) {
    if (item.part == Part::Unclassified) report["unclassified"].push_back(item.tensor.name);
  }
}

void add_options(Figures& out, const Inspection& inspection, const InspectSections& sections) {
  if (inspection.memory) {
    Json fits = Json::array();
    for (const MemoryFit& fit : inspection.fits) {
      fits.push_back({{"type", fit.type},
                      {"weight_bytes", fit.weight_bytes},
                      {"weights_fit", fit.weights_fit},
                      {"longest_context", or_null(fit.longest_context)}});
    }
    out.add("memory", kReasoned, {{"bytes", *inspection.memory}, {"fits", std::move(fits)}});
  }
  if (inspection.taps) {
    Json taps = Json::array();
    for (const TapEntry& tap : *inspection.taps) {
      taps.push_back({{"layer", tap.layer}, {"energy_by_lag", tap.energy_by_lag}, {"mean_lag", or_null(tap.mean_lag)}});
    }
    out.add("taps", "measured", std::move(taps));
  }
  if (sections.tensors) {
    Json& tensors = out.report["tensors"] = Json::array();
    for (const Tensor& tensor : inspection.tensors()) {
      tensors.push_back(
          {{"name", tensor.name}, {"type", name_of(tensor.type)}, {"shape", tensor.shape}, {"bytes", tensor.bytes}});
    }
  }
  if (sections.metadata) out.add("metadata", "reported", shown_metadata(inspection.checkpoint));
}

}  // namespace

Json shown_metadata(const Checkpoint& checkpoint) {
  if (checkpoint.container != Container::Gguf) return json_asset(checkpoint, "config.json");
  constexpr size_t kLongestArray = 512;  // Lists with an entry for each layer stay; vocabularies go.
  Json::object_t keys;
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    Json shown = lfm::to_json(value);
    if (shown.is_array() && shown.size() > kLongestArray)
      shown = {{"type", type_name(value)}, {"length", shown.size()}};
    keys.emplace_back(key, std::move(shown));
  }
  return keys;
}

Json to_json(const Inspection& inspection, const InspectSections& sections) {
  const Location& location = inspection.checkpoint.location;
  Figures out;
  out.report = {{"name", inspection.name}, {"family", inspection.ledger.family}};
  if (!location.files->revision().empty()) out.report["revision"] = location.files->revision();
  if (!inspection.planned_type.empty()) out.report["as"] = inspection.planned_type;
  add_weights(out, inspection);
  add_cache(out, inspection);
  add_tables(out.report, inspection.ledger);
  add_options(out, inspection, sections);
  out.report["basis"] = std::move(out.basis);
  out.report["reasons"] = std::move(out.reasons);
  if (location.remote)
    out.report["transfer"] = {{"requests", location.transfer().requests}, {"bytes", location.transfer().bytes}};
  return std::move(out.report);
}

}  // namespace lfm::cli
