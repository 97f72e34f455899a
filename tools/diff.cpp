#include "lib/check/diff.h"

#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/ledger/cache.h"
#include "tools/json_values.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr size_t kShownRows = 12;

struct LedgerRow {
  std::string key, label;  ///< The key is `inspect`'s.
  std::optional<int64_t> a, b;

  std::optional<double> ratio() const {
    return a > 0 && b ? std::optional(static_cast<double>(*b) / static_cast<double>(*a)) : std::nullopt;
  }
};

std::vector<LedgerRow> side_by_side(const Checkpoint& first, const Checkpoint& second) {
  const Ledger a = make_ledger(first.tensors, Hints::of(first)), b = make_ledger(second.tensors, Hints::of(second));
  std::vector<LedgerRow> rows = {{"layers", "layers", std::ssize(a.layers), std::ssize(b.layers)},
                                 {"tensor_count", "tensors", a.inventory.tensor_count, b.inventory.tensor_count},
                                 {"tensor_bytes", "bytes", a.tensor_bytes, b.tensor_bytes},
                                 {"parameters.total", "parameters", a.total.value, b.total.value}};
  for (size_t i = 0; i < kPartCount; ++i) {
    const auto part = static_cast<Part>(i);
    if (a[part].bytes + b[part].bytes == 0) continue;
    rows.push_back({fmt::format("parameters.{}", key_of(part)), fmt::format("  {}", label_of(part)),
                    a[part].parameters.value, b[part].parameters.value});
  }
  rows.push_back({"parameters.active", "active", a.active.value, b.active.value});
  rows.push_back({"parameters.active_without_head", "  without the head", a.active_without_head.value,
                  b.active_without_head.value});
  rows.push_back({"weight_bytes_per_token", "bytes read per token", a.weight_bytes_per_token.value,
                  b.weight_bytes_per_token.value});
  const auto cache = [](const Ledger& ledger, int64_t CacheLedger::* field) {
    const std::optional<CacheLedger> found = cache_ledger(ledger, {.context = ledger.usual_context()});
    return found ? std::optional((*found).*field) : std::nullopt;
  };
  rows.push_back({"cache.bytes_per_token", "cache bytes per token", cache(a, &CacheLedger::bytes_per_token),
                  cache(b, &CacheLedger::bytes_per_token)});
  rows.push_back({"cache.fixed_bytes", "fixed cache bytes", cache(a, &CacheLedger::fixed_bytes),
                  cache(b, &CacheLedger::fixed_bytes)});
  return rows;
}

Json to_json(const std::vector<LedgerRow>& ledger, const Difference& difference, bool values) {
  Json report = {{"different", difference.any()},
                 {"ledger", Json::object()},
                 {"config", Json::array()},
                 {"tensors", Json::array()}};
  for (const LedgerRow& row : ledger)
    report["ledger"][row.key] = {{"a", or_null(row.a)}, {"b", or_null(row.b)}, {"ratio", or_null(row.ratio())}};
  for (const KeyChange& change : difference.keys) {
    Json entry = {{"change", name_of(change.change)}, {"key", change.key}};
    if (change.change == Change::Moved) entry["moved_to"] = change.moved_to;
    if (!change.before.empty()) entry["a"] = Json::parse(change.before);
    if (!change.after.empty()) entry["b"] = Json::parse(change.after);
    report["config"].push_back(std::move(entry));
  }
  for (const TensorChange& change : difference.tensors) {
    Json entry = {{"change", name_of(change.change)}, {"name", change.name}};
    if (!change.before.empty()) entry["a"] = change.before;
    if (!change.after.empty()) entry["b"] = change.after;
    report["tensors"].push_back(std::move(entry));
  }
  if (values) {
    report["values_compared"] = difference.values_compared;
    report["values"] = Json::array();
    for (const ValueChange& change : difference.values) {
      report["values"].push_back({{"name", change.name},
                                  {"relative_error", or_null(change.relative_error)},
                                  {"max_error", or_null(change.max_error)}});
    }
  }
  report["tokenizer"] = difference.tokenizer;
  report["template"] = difference.chat_template;
  report["notes"] = difference.notes;
  return report;
}

/// "old -> new", or whichever there is.
std::string transition(const std::string& before, const std::string& after) {
  constexpr size_t kLongest = 28;
  if (before.empty() || after.empty() || before == after) {
    const std::string& text = before.empty() ? after : before;
    return text.size() > 2 * kLongest ? text.substr(0, 2 * kLongest) + "..." : text;
  }
  // Long values, such as lists of layers, are shown from just before where they part.
  const auto same = static_cast<size_t>(std::ranges::mismatch(before, after).in1 - before.begin());
  const size_t from = same + 8 > kLongest && std::max(before.size(), after.size()) > kLongest ? same - 8 : 0;
  const auto cut = [&](const std::string& text) {
    return (from > 0 ? "..." : "") + text.substr(from, kLongest) + (text.size() > from + kLongest ? "..." : "");
  };
  return cut(before) + " -> " + cut(after);
}

/// `name` with "*" for each number between dots, so that a change in every layer takes one row.
std::string without_numbers(std::string name) {
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    const size_t end = name.find_first_not_of("0123456789", dot + 1);
    if (end != std::string::npos && end > dot + 1 && name[end] == '.') name.replace(dot + 1, end - dot - 1, "*");
  }
  return name;
}

Rows tensor_rows(const std::vector<TensorChange>& changes, bool all) {
  std::map<std::vector<std::string>, std::vector<const TensorChange*>> groups;
  for (const TensorChange& change : changes) {
    groups[{std::string(name_of(change.change)), all ? change.name : without_numbers(change.name),
            transition(change.before, change.after)}]
        .push_back(&change);
  }
  Rows rows;
  for (const auto& [row, members] : groups) {
    rows.push_back(
        {fmt::format("{:8}{}: {}", row[0],
                     members.size() == 1 ? members[0]->name : fmt::format("{} ({})", row[1], members.size()), row[2])});
  }
  return rows;
}

std::string commit_of(const Checkpoint& checkpoint) {
  const std::string commit = checkpoint.location.files->revision();
  return commit.empty() ? "" : " @ " + commit.substr(0, 8);
}

class Diff final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"A", &first_, "A file, folder, Hub name or URL"},
            {"B", &second_, "The model to compare it with"},
            {"--values", &values_, "Also read the weights and measure each tensor's error"},
            {"--all", &all_, "List every tensor that differs, not a summary"}};
  }

  Outcome run(const Common& common) override {
    auto opening = std::async(std::launch::async, [this] { return open_checkpoint(second_); });
    const Checkpoint a = open_checkpoint(first_), b = opening.get();
    const std::vector<LedgerRow> ledger = side_by_side(a, b);
    const Difference difference = [&] {
      if (!values_) return diff_models(a, b);
      ProgressBar bar(common, ProgressBar::Unit::Bytes);
      return diff_models(a, b, {.values = true, .threads = common.threads, .progress = bar.callback()});
    }();
    if (common.json) {
      print_json(to_json(ledger, difference, values_));
    } else {
      print_heading("A: " + a.where + commit_of(a));
      print_heading("B: " + b.where + commit_of(b));
      print_ledger(ledger);
      print_difference(difference);
    }
    return difference.any() ? Outcome::Failed : Outcome::Done;
  }

 private:
  static void print_ledger(const std::vector<LedgerRow>& ledger) {
    Rows rows = {{"", "A", "B", "B / A"}};
    for (const LedgerRow& row : ledger) {
      rows.push_back({row.label, row.a ? grouped(*row.a) : "?", row.b ? grouped(*row.b) : "?",
                      row.ratio() ? fmt::format("{:.2f}", *row.ratio()) : ""});
    }
    print_table(rows, "lrrr");
  }

  void print_section(const std::string& title, Rows rows, std::string_view alignment, bool shorten = false) const {
    print_heading(rows.empty() ? title + ": no difference found" : title);
    const size_t hidden = shorten && !all_ && rows.size() > kShownRows + 1 ? rows.size() - kShownRows : 0;
    rows.resize(rows.size() - hidden);
    print_table(rows, alignment);
    if (hidden > 0) print_line(fmt::format("  and {} more; --all lists them", hidden));
  }

  void print_difference(const Difference& difference) const {
    Rows keys, values, tokenizer, chat_template;
    for (const KeyChange& change : difference.keys) {
      keys.push_back({fmt::format("{:8}{}{}: {}", name_of(change.change), change.key,
                                  change.moved_to.empty() ? "" : " -> " + change.moved_to,
                                  transition(change.before, change.after))});
    }
    print_section("Config", keys, "l");
    print_section("Tensor names, types and shapes", tensor_rows(difference.tensors, all_), "l", true);
    if (!difference.values.empty()) values.push_back({"", "relative error", "largest"});
    for (const ValueChange& change : difference.values) {
      const auto number = [](std::optional<double> value) { return value ? fmt::format("{:.3g}", *value) : "?"; };
      values.push_back({change.name, number(change.relative_error), number(change.max_error)});
    }
    if (values_) {
      print_section(fmt::format("Values of {} tensors", difference.values_compared) +
                        (values.empty() ? "" : fmt::format(": {} differ", difference.values.size())),
                    values, "lrr", true);
    }
    for (const std::string& phrase : difference.tokenizer) tokenizer.push_back({phrase});
    for (const std::string& phrase : difference.chat_template) chat_template.push_back({phrase});
    print_section("Tokenizer", tokenizer, "l");
    print_section("Chat template", chat_template, "l");
    for (const std::string& note : difference.notes) print_line("Note: " + note + ".");
    if (!values_ && !difference.any()) print_line("The weights' values were not read; --values compares them.");
  }

  std::string first_, second_;
  bool values_ = false, all_ = false;
};

const Register<Diff> kDiff("diff", "Compare two models: ledgers, config, tensors, tokenizer and template",
                           "lfmtool diff ./base ./tuned --values");

}  // namespace
}  // namespace lfm::cli
