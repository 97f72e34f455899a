#include "tools/verify_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "tools/html.h"
#include "tools/json_values.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

constexpr size_t kShownLines = 6, kShownReplyBytes = 240;

const char* name_of(Status status) {
  return status == Status::Passed ? "passed" : status == Status::Failed ? "failed" : "skipped";
}

const char* name_of(Verdict verdict) {
  constexpr const char* kNames[] = {"broken", "inconclusive", "not run", "works", "lossy as expected", "faithful"};
  return kNames[std::to_underlying(verdict)];
}

std::string conclusion(const Verification& result) {
  switch (result.verdict()) {
    case Verdict::Broken:
      return fmt::format("FAILED: broken, first at the {} stage.", result.first_failed()->name);
    case Verdict::Inconclusive:
      return "INCONCLUSIVE: nothing failed, but lfmtool cannot run this file.";
    case Verdict::Unrun:
      return "PASSED: the source's settings and tensors. The model does not write text, so it was not run.";
    case Verdict::Works:
      return "PASSED: the file runs. Add --against SOURCE to learn whether it is the source's model.";
    case Verdict::Lossy:
      return "PASSED: the source's model, lossy as expected for its types.";
    default:
      return "PASSED: the source's model, with no measurable loss.";
  }
}

void print_some(const char* label, const std::vector<std::string>& lines) {
  for (size_t i = 0; i < std::min(lines.size(), kShownLines); ++i)
    print_line(fmt::format("    {}: {}", label, lines[i]));
  if (lines.size() > kShownLines)
    print_line(fmt::format("    and {} more; --json lists them", lines.size() - kShownLines));
}

void print_figures(const Verification& result) {
  std::vector<std::vector<std::string>> rows;
  if (const auto& found = result.divergence) {
    rows = {{"mean KL",
             fmt::format("{:.3g} ± {:.2g}", found->kl_mean, found->kl_mean_error) +
                 (result.expected_kl ? fmt::format(" (expected for these types: {:.3g})", *result.expected_kl) : "")},
            {"99th percentile", fmt::format("{:.3g} ± {:.2g}", found->kl_p99, found->kl_p99_error)},
            {"top-1 agreement", fmt::format("{:.1f}%", 100 * found->top1_agreement)},
            {"perplexity", fmt::format("{:.5g} (source: {:.5g})", *result.perplexity, found->source_perplexity)}};
  } else if (result.perplexity) {
    rows = {{"perplexity", fmt::format("{:.5g}", *result.perplexity)}};
  }
  if (const auto& gate = result.gate) {
    rows.push_back({"greedy gate", fmt::format("{}/{} (near-ties: {}, real flips: {})", gate->agreed, gate->positions,
                                               gate->near_ties, gate->flips())});
  }
  print_table(rows, "ll", 4);
}

void print_samples(const Verification& result) {
  for (const Sample& sample : result.samples) {
    std::string answer = sample.answer;
    std::ranges::replace(answer, '\n', ' ');
    if (answer.size() > kShownReplyBytes) answer = answer.substr(0, answer.rfind(' ', kShownReplyBytes)) + " ...";
    print_line("    > " + sample.prompt);
    print_line("      " + std::string(sample.thinking.empty() ? "" : "(after thinking) ") + answer);
  }
}

void print_verification(const Verification& result) {
  const std::string content = result.type.empty() ? ""
                                                  : fmt::format(" (mostly {}, {})", result.type,
                                                                human_bytes(static_cast<double>(result.bytes)));
  print_heading(result.where + content + (result.against.empty() ? "" : " against " + result.against));
  for (const Stage* stage : result.stages()) {
    print_line(fmt::format("  {:12}{:9}{}", stage->name, name_of(stage->status()), stage->summary));
    if (stage == &result.logits) print_figures(result);
    if (stage == &result.generation) print_samples(result);
    print_some("error", stage->failures);
    print_some("warning", stage->warnings);
  }
  print_heading(conclusion(result));
  if (result.passed() && !result.generation.warnings.empty())
    print_heading("WARNING: the file writes badly. If its source does not, choose a type with more bits.");
}

constexpr std::string_view kBody = R"html(<h1>Verification</h1>
<p class="dim" id="against"></p>
<div id="table"></div>
<div id="plot"></div>
<div id="files"></div>
)html";

constexpr std::string_view kScript = R"js(
const short = file => file.file.split('/').pop();
const figure = value => value === null ? '' : value.toPrecision(3);
$('against').append(data[0].against ? 'Against ' + data[0].against : 'Without a source');
$('table').append(table(['File', 'MB', 'Mean KL', 'Expected', '99th percentile', 'Top-1', 'Perplexity', 'Verdict'],
  data.map(file => [short(file), (file.bytes / 1e6).toFixed(1), figure(file.kl_mean), figure(file.kl_expected),
    figure(file.kl_p99), figure(file.top1_agreement), figure(file.perplexity), file.verdict])));

const points = data.filter(file => file.kl_mean !== null);
if (points.length) {
  const log = file => Math.log10(Math.max(file.kl_mean, 1e-6));
  const low = Math.floor(Math.min(...points.map(log))), high = Math.floor(Math.max(...points.map(log))) + 1;
  const widest = 1.25 * Math.max(...points.map(file => file.bytes));
  const x = bytes => 60 + 720 * bytes / widest, y = power => 300 - 285 * (power - low) / (high - low);
  const svg = el('svg', {viewBox: '0 0 820 335', role: 'img'});
  for (let power = low; power <= high; ++power) {
    svg.append(el('line', {x1: 60, x2: 780, y1: y(power), y2: y(power), stroke: 'var(--line)'}),
               el('text', {x: 52, y: y(power) + 4, 'text-anchor': 'end'}, '1e' + power));
  }
  for (let i = 0; i <= 5; ++i)
    svg.append(el('text', {x: x(widest * i / 5), y: 322, 'text-anchor': 'middle'}, (widest * i / 5e6).toFixed(1) + ' MB'));
  for (const file of points) {
    const [across, down] = [x(file.bytes), y(log(file))];
    svg.append(el('line', {x1: across, x2: across, y1: down, y2: down, 'stroke-width': 9, 'stroke-linecap': 'round',
                           stroke: file.passed ? 'var(--accent)' : '#d1242f'}),
               el('text', {x: across + 9, y: down - 4}, short(file)));
  }
  $('plot').append(el('h2', {}, 'Mean KL against size'), svg);
}

for (const file of data) {
  $('files').append(el('h2', {}, short(file) + ': ' + file.verdict));
  for (const stage of file.stages) {
    $('files').append(el('p', {}, el('b', {}, stage.name + ' ' + stage.status + ' '), el('small', {}, stage.summary)),
                      el('ul', {}, ...[...stage.failures, ...stage.warnings].map(line => el('li', {}, line))));
  }
  for (const sample of file.samples) $('files').append(el('p', {}, el('small', {}, sample.prompt + ' '), sample.answer));
}
)js";

}  // namespace

Json verification_json(const Verification& result) {
  const auto figure = [&](double Divergence::* field) {
    return result.divergence ? Json(*result.divergence.*field) : Json();
  };
  Json report = {{"file", result.where},
                 {"against", result.against.empty() ? Json() : Json(result.against)},
                 {"type", result.type},
                 {"bytes", result.bytes},
                 {"passed", result.passed()},
                 {"verdict", name_of(result.verdict())},
                 {"first_failed_stage", result.first_failed() != nullptr ? Json(result.first_failed()->name) : Json()},
                 {"stages", Json::array()},
                 {"positions", result.positions},
                 {"kl_mean", figure(&Divergence::kl_mean)},
                 {"kl_mean_error", figure(&Divergence::kl_mean_error)},
                 {"kl_expected", or_null(result.expected_kl)},
                 {"kl_median", figure(&Divergence::kl_median)},
                 {"kl_p99", figure(&Divergence::kl_p99)},
                 {"kl_p99_error", figure(&Divergence::kl_p99_error)},
                 {"top1_agreement", figure(&Divergence::top1_agreement)},
                 {"perplexity", or_null(result.perplexity)},
                 {"source_perplexity", figure(&Divergence::source_perplexity)},
                 {"stepping_error", or_null(result.stepping_error)},
                 {"image_embedding_error", or_null(result.embedding_error)},
                 {"first_diverging_layer", or_null(result.first_diverging_layer)},
                 {"gate", nullptr},
                 {"samples", Json::array()},
                 {"tensors", Json::array()}};
  for (const Stage* stage : result.stages()) {
    report["stages"].push_back({{"name", stage->name},
                                {"status", name_of(stage->status())},
                                {"summary", stage->summary},
                                {"failures", stage->failures},
                                {"warnings", stage->warnings},
                                {"seconds", stage->seconds}});
  }
  if (const auto& gate = result.gate) {
    report["gate"] = {{"positions", gate->positions},
                      {"agreed", gate->agreed},
                      {"near_ties", gate->near_ties},
                      {"flips", gate->flips()}};
  }
  for (const Sample& sample : result.samples) {
    report["samples"].push_back({{"prompt", sample.prompt},
                                 {"thinking", sample.thinking},
                                 {"answer", sample.answer},
                                 {"problem", sample.problem.empty() ? Json() : Json(sample.problem)}});
  }
  for (const TensorError& tensor : result.tensor_errors) {
    report["tensors"].push_back({{"name", tensor.name},
                                 {"type", lfm::name_of(tensor.type)},
                                 {"error", tensor.error},
                                 {"expected", tensor.expected},
                                 {"worst_block", tensor.worst_block}});
  }
  return report;
}

void print_verifications(std::span<const Verification> results) {
  std::vector<std::vector<std::string>> rows = {{"file", "size", "mean KL", "99th", "top-1", "perplexity", "verdict"}};
  for (const Verification& result : results) {
    print_verification(result);
    if (results.size() == 1) return;
    print_line();
    const auto& found = result.divergence;
    rows.push_back({result.where, human_bytes(static_cast<double>(result.bytes)),
                    found ? fmt::format("{:.3g}", found->kl_mean) : "",
                    found ? fmt::format("{:.3g}", found->kl_p99) : "",
                    found ? fmt::format("{:.1f}%", 100 * found->top1_agreement) : "",
                    result.perplexity ? fmt::format("{:.5g}", *result.perplexity) : "", name_of(result.verdict())});
  }
  if (!results.empty()) print_table(rows, "lrrrrrl", 0);
}

std::string verification_html(std::span<const Verification> results) {
  Json data = Json::array();
  for (const Verification& result : results) {
    data.push_back(verification_json(result));
    data.back().erase("tensors");
  }
  return html_page("Verification", kBody, data, kScript);
}

}  // namespace lfm::cli
