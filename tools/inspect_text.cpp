#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "tools/inspect_report.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr size_t kColumns = 80;

std::string count_text(std::optional<int64_t> count) { return !count ? "?" : *count == 0 ? "" : grouped(*count); }

std::string bytes_text(std::optional<int64_t> bytes) {
  return !bytes ? "?" : *bytes == 0 ? "" : human_bytes(static_cast<double>(*bytes));
}

std::string bits_text(std::optional<double> bits) { return bits ? fmt::format("{:.2f}", *bits) : ""; }

/// Memory is sold in powers of two.
std::string memory_text(int64_t bytes) {
  if (bytes < 1 << 20) return grouped(bytes) + " B";
  const bool large = bytes >= 1 << 30;
  return fmt::format("{:.{}f} {}", static_cast<double>(bytes) / (large ? 1 << 30 : 1 << 20), large ? 2 : 1,
                     large ? "GiB" : "MiB");
}

/// Breaks at spaces, and indents what is carried over.
void print_wrapped(std::string text) {
  for (size_t cut = 0; text.size() > kColumns && (cut = text.rfind(' ', kColumns)) != std::string::npos && cut > 8;) {
    print_line(text.substr(0, cut));
    text.replace(0, cut, "   ");
  }
  print_line(text);
}

void print_title(const Inspection& inspection) {
  const Ledger& ledger = inspection.ledger;
  const std::string revision = inspection.checkpoint.location.files->revision();
  print_heading(inspection.name + (revision.empty() ? "" : " @ " + revision.substr(0, 8)) +
                (inspection.planned_type.empty() ? "" : ", as " + inspection.planned_type));
  std::map<std::string, int64_t> bytes;
  for (const Item& item : ledger.inventory.items) bytes[item.format] += item.bytes;
  std::vector<std::string> formats;
  formats.reserve(bytes.size());
  for (const auto& entry : bytes) formats.push_back(entry.first);
  std::ranges::stable_sort(formats, std::greater(), [&](const std::string& format) { return bytes[format]; });
  print_wrapped(fmt::format("  {}, {} tensors, {} of {}", ledger.family.empty() ? "unnamed family" : ledger.family,
                            grouped(ledger.inventory.tensor_count),
                            human_bytes(static_cast<double>(ledger.tensor_bytes)), fmt::join(formats, ", ")));
}

/// The roles of a part get rows of their own only where their widths differ.
void add_role_rows(Rows& rows, const Ledger& ledger, Part part) {
  Rows roles;
  for (const RoleEntry& role : ledger.roles) {
    if (role.part != part) continue;
    roles.push_back(
        {"  " + role.name, count_text(role.parameters), bits_text(bits_per_weight(role.bytes, role.parameters))});
  }
  if (std::ranges::all_of(roles, [&](const auto& row) { return row[2] == roles.front()[2]; })) return;
  rows.append_range(roles);
}

void print_parts(const Inspection& inspection) {
  const Ledger& ledger = inspection.ledger;
  Rows rows = {{"", "parameters", "bits", "active", "per token"},
               {"", inspection.planned_type.empty() ? "(measured)" : "(reasoned)", "", "(reasoned)", "(reasoned)"}};
  for (const Part part : ledger.present_parts()) {
    const bool tied = ledger.inventory.tied_head && ledger[Part::Head].bytes == 0;
    if (tied && part == Part::Head) continue;
    const bool both = tied && part == Part::Embedding;
    const PartEntry &stored = ledger[part], &used = ledger[both ? Part::Head : part];
    rows.push_back({both ? "embedding and tied head" : std::string(label_of(part)), count_text(stored.parameters.value),
                    bits_text(bits_per_weight(stored.bytes, stored.parameters.value)), count_text(used.active.value),
                    bytes_text(used.active_bytes.value)});
    if (part == Part::NotParameters) rows.back() = {rows.back()[0], "(" + rows.back()[1] + ")"};
    add_role_rows(rows, ledger, part);
  }
  rows.push_back({"total", count_text(ledger.total.value), bits_text(ledger.bits()), count_text(ledger.active.value),
                  bytes_text(ledger.weight_bytes_per_token.value)});
  if (ledger.language.value && ledger.language.value != ledger.total.value) {
    rows.push_back({"  language model alone", count_text(ledger.language.value)});
  }
  rows.push_back({"  without the head", "", "", count_text(ledger.active_without_head.value)});
  if (const std::optional<SizeClaim>& claim = inspection.claim) {
    rows.push_back({fmt::format("  \"{:.10}\" (reported)", claim->text), grouped(claim->total), "",
                    claim->active ? grouped(*claim->active) : ""});
  }
  print_table(rows, "lrrrr");

  if (ledger.overhead_bytes > 0) {
    print_wrapped(fmt::format("  Stored as {} elements, of which {} ({}) are scales and other quantization overhead.",
                              grouped(ledger.stored_elements), grouped(ledger.overhead_elements),
                              bytes_text(ledger.overhead_bytes)));
  }
  if (!ledger.total.value) print_wrapped("  ? " + ledger.total.reason);
  if (!ledger.active.value && ledger.active.reason != ledger.total.reason) print_wrapped("  ? " + ledger.active.reason);
  if (const auto ceiling = inspection.bandwidth ? ledger.speed_ceiling(*inspection.bandwidth) : std::nullopt) {
    print_line(fmt::format("  At {:g} GB/s the weights allow at most {:.1f} tokens/s (reasoned).",
                           *inspection.bandwidth, *ceiling));
  }
}

/// One letter for each layer, then what the letters mean.
void print_strip(const char* label, const std::vector<std::string>& kinds) {
  std::map<std::string, char> letters = {
      {"", '.'}, {"attention", 'A'}, {"sliding attention", 'S'}, {"latent attention", 'L'}, {"unknown", '?'}};
  std::string strip, taken = ".ASL?";
  std::vector<std::string> legend;
  for (const std::string& kind : kinds) {
    if (!letters.contains(kind)) {
      const std::string choices = kind.substr(0, 1) + "123456789*";
      taken += letters[kind] = choices[std::min(choices.find_first_not_of(taken), choices.size() - 1)];
    }
    if (!kind.empty() && !strip.contains(letters[kind])) {
      legend.push_back(fmt::format("{}: {} {}", letters[kind], std::ranges::count(kinds, kind), kind));
    }
    strip += letters[kind];
  }
  if (legend.empty()) return;
  const std::string meaning = fmt::format("{}", fmt::join(legend, ", "));
  if (legend.size() == 1 && !strip.contains('.'))
    return print_wrapped(fmt::format("  {:6}{}", label, meaning.substr(3)));
  constexpr size_t kWidth = kColumns - 8;
  for (size_t at = 0; at < strip.size(); at += kWidth)
    print_line(fmt::format("  {:6}{}", at == 0 ? label : "", strip.substr(at, kWidth)));
  print_wrapped("        " + meaning);
}

std::string feed_forward_text(const LayerEntry& layer) {
  if (!layer.experts) return layer.feed_forward;
  return fmt::format("{} ({} of {})", layer.feed_forward, count_text(layer.experts_per_token), *layer.experts);
}

void print_layers(const Ledger& ledger, bool each) {
  if (ledger.layers.empty()) return;
  print_heading(fmt::format("{} layers", ledger.layers.size()));
  std::vector<std::string> mixers, feed_forwards;
  Rows rows = {{"", "mixer", "parameters", "feed-forward", "parameters"}};
  for (const LayerEntry& layer : ledger.layers) {
    mixers.push_back(layer.mixer);
    feed_forwards.push_back(feed_forward_text(layer));
    rows.push_back({std::to_string(rows.size() - 1), layer.mixer, count_text(layer.mixer_parameters),
                    feed_forwards.back(), count_text(layer.feed_forward_parameters)});
  }
  if (each) return print_table(rows, "rlrlr");
  if (std::ranges::all_of(ledger.layers,
                          [](const LayerEntry& layer) { return layer.mixer.empty() || layer.feed_forward.empty(); })) {
    for (size_t i = 0; i < mixers.size(); ++i) mixers[i] += feed_forwards[i];
    return print_strip("block", mixers);
  }
  print_strip("mixer", mixers);
  print_strip("FFN", feed_forwards);
}

void print_cache(const Inspection& inspection) {
  const CacheOptions& options = inspection.cache_options;
  print_heading(fmt::format("Cache for {}{} tokens in {} (reasoned)",
                            options.batch > 1 ? grouped(options.batch) + " x " : "", grouped(options.context),
                            name_of(options.kv_type)));
  if (!inspection.cache) return print_wrapped("  ? " + inspection.ledger.cache_unknown);
  const CacheLedger& cache = *inspection.cache;
  print_wrapped(fmt::format("  {}, from {} B per token and {} fixed{}", memory_text(cache.total_bytes),
                            grouped(cache.bytes_per_token), memory_text(cache.fixed_bytes),
                            options.batch > 1 ? " per sequence" : ""));
  if (cache.fully_allocated_bytes != cache.total_bytes) {
    print_line(fmt::format("  {} where windowed layers are fully allocated", memory_text(cache.fully_allocated_bytes)));
  }
  if (cache.all_attention_bytes > cache.fully_allocated_bytes) {
    print_line(fmt::format("  {} if every layer had full attention", memory_text(*cache.all_attention_bytes)));
  }
}

void print_unclassified(const Ledger& ledger, bool all) {
  constexpr size_t kShown = 3;
  Rows rows;
  for (const Item& item : ledger.inventory.items) {
    if (item.part == Part::Unclassified) rows.push_back({item.tensor.name, to_string(item.tensor.shape)});
  }
  if (rows.empty()) return;
  const bool cut = !all && rows.size() > kShown;
  print_heading(cut ? fmt::format("Unclassified ({} of {}; --tensors lists all)", kShown, rows.size())
                    : "Unclassified");
  if (cut) rows.resize(kShown);
  print_table(rows, "ll");
}

void print_fits(const Inspection& inspection) {
  print_heading(fmt::format("What fits in {} (reasoned; weights and cache only)", memory_text(*inspection.memory)));
  Rows rows = {{"type", "weights", "longest context"}};
  for (const MemoryFit& fit : inspection.fits) {
    const bool fits = fit.weights_fit && fit.longest_context != 0;
    rows.push_back({fit.type, memory_text(fit.weight_bytes), fits ? count_text(fit.longest_context) : "does not fit"});
  }
  print_table(rows, "lrr");
}

void print_taps(const std::vector<TapEntry>& taps) {
  print_heading("Convolution taps (measured)");
  if (taps.empty()) return print_line("  The model has no convolutions.");
  Rows rows = {{"layer", "mean lag", "share of the energy at lag 0, 1, ..."}};
  for (const TapEntry& tap : taps) {
    std::string shares;
    for (const double share : tap.energy_by_lag) shares += fmt::format("{:5.1f}% ", 100 * share);
    rows.push_back(
        {std::to_string(tap.layer), bits_text(tap.mean_lag), tap.mean_lag ? shares : "all zero, or not finite"});
  }
  print_table(rows, "rrl");
}

}  // namespace

void print(const Inspection& inspection, const InspectSections& sections) {
  print_title(inspection);
  print_parts(inspection);
  print_layers(inspection.ledger, sections.layers);
  print_cache(inspection);
  print_unclassified(inspection.ledger, sections.tensors);
  if (inspection.memory) print_fits(inspection);
  if (inspection.taps) print_taps(*inspection.taps);
  if (sections.metadata) {
    print_heading("Metadata (reported)");
    const Json metadata = shown_metadata(inspection.checkpoint);
    for (const auto& entry : metadata.items())
      print_line(fmt::format("  {} = {}", entry.key(), dump_json(entry.value())));
  }
  if (sections.tensors) {
    print_heading(inspection.planned_tensors.empty() ? "Tensors as stored" : "Tensors as planned");
    Rows rows;
    for (const Tensor& tensor : inspection.tensors()) {
      rows.push_back({tensor.name, std::string(name_of(tensor.type)), to_string(tensor.shape),
                      grouped(static_cast<int64_t>(tensor.bytes))});
    }
    print_table(rows, "lllr");
  }
}

}  // namespace lfm::cli
