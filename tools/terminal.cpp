#include "tools/terminal.h"

#include <fmt/core.h>
#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <sstream>

#include "lib/text/unicode.h"

namespace lfm::cli {
namespace {

std::atomic<bool> g_interrupted = false;

/// Calls `visit(code_point, its_bytes)` for each character. A byte that is not UTF-8 has a negative code point.
template <class Visit>
void for_each_character(std::string_view text, const Visit& visit) {
  while (!text.empty()) {
    utf8proc_int32_t code = -1;
    const auto read = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
    const size_t size = read > 0 ? read : 1;
    visit(read > 0 ? code : -1, text.substr(0, size));
    text.remove_prefix(size);
  }
}

int display_width(std::string_view text) {
  int width = 0;
  for_each_character(text, [&](int32_t code, std::string_view) { width += utf8proc_charwidth(code); });
  return width;
}

void print_labelled(std::string_view label, int colour, std::string_view text) {
  const std::string styled =
      has_colour(STDERR_FILENO) ? fmt::format("\033[1;{}m{}\033[0m", colour, label) : std::string(label);
  std::fputs(fmt::format("{}: {}\n", styled, printable(text)).c_str(), stderr);
}

}  // namespace

std::string printable(std::string_view text, bool keep_lines) {
  std::string out;
  for_each_character(text, [&](int32_t code, std::string_view bytes) {
    const bool control = code < 0x20 || (code >= 0x7F && code < 0xA0);
    const bool reorders = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
    if ((!control && !reorders) || (keep_lines && (code == '\n' || code == '\t'))) {
      out += bytes;
    } else if (code == '\n') {
      out += "\\n";
    } else {
      out += code < 0x80 ? fmt::format("\\x{:02x}", static_cast<uint8_t>(bytes[0])) : fmt::format("\\u{:04x}", code);
    }
  });
  return out;
}

bool has_colour(int descriptor) {
  const char* refusal = std::getenv("NO_COLOR");
  return isatty(descriptor) != 0 && (refusal == nullptr || *refusal == '\0');
}

void print_line(std::string_view text) { fmt::print("{}\n", printable(text)); }

void print_heading(std::string_view text) {
  if (!has_colour(STDOUT_FILENO)) return print_line(text);
  fmt::print("\033[1m{}\033[0m\n", printable(text));
}

void print_json(const Json& value) { fmt::print("{}\n", dump_json(value, 2)); }

void flush_output() {
  if (std::fflush(stdout) != 0) throw system_error("standard output", "cannot write the result");
}

void print_error(std::string_view text) { print_labelled("error", 31, text); }
void print_warning(std::string_view text) { print_labelled("warning", 33, text); }

void print_note(const Common& common, std::string_view text) {
  if (!common.quiet) print_labelled("note", 36, text);
}

void print_findings(const Common& common, const Findings& findings) {
  for (const Finding& finding : findings.all) {
    const Error sentence(finding.where, finding.cause, finding.fix);
    if (finding.severity == Severity::Warning) print_warning(sentence.what());
    if (finding.severity == Severity::Note) print_note(common, sentence.what());
  }
}

void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment, int indent) {
  std::vector<int> widths(alignment.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths.at(i) = std::max(widths.at(i), display_width(printable(row[i])));
  }
  for (const auto& row : rows) {
    std::string line(indent, ' ');
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]), padding(widths[i] - display_width(cell), ' ');
      line.append(alignment[i] == 'r' ? padding + cell : cell + padding).append("  ");
    }
    print_line(line.erase(line.find_last_not_of(' ') + 1));
  }
}

std::string grouped(int64_t count) {
  std::string text = std::to_string(count);
  for (int64_t i = std::ssize(text) - 3; i > (count < 0 ? 1 : 0); i -= 3) text.insert(i, ",");
  return text;
}

std::string human_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 || bytes >= 99.95 ? 0 : bytes >= 9.995 ? 1 : 2, kUnits[unit]);
}

uint64_t parse_size(const std::string& text, const std::string& option) {
  std::istringstream stream(text);
  double value = 0;
  std::string unit;
  stream >> value >> unit;
  for (char& letter : unit) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  if (unit.ends_with('B')) unit.pop_back();
  const size_t power = unit.empty() ? 0 : std::string_view("KMGT").find(unit[0]) + 1;
  const bool known = unit.empty() || (power > 0 && (unit.size() == 1 || unit.substr(1) == "I"));
  const double bytes = value * std::pow(unit.size() == 2 ? 1024 : 1000, power);
  if (!known || !stream.eof() || bytes < 1 || bytes > 1e18) {
    throw Error(option, "'" + text + "' is not a size", "Write it as in 500MB, 1.5GB or 16GiB");
  }
  return std::llround(bytes);
}

std::string read_standard_input() {
  std::string text;
  std::array<char, 1 << 16> buffer;
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), stdin)) text.append(buffer.data(), count);
  if (std::ferror(stdin) != 0) throw system_error("standard input", "cannot read the text");
  return text;
}

std::string read_turn() {
  std::string text = unicode::with_unix_newlines(without_bom(read_standard_input()));
  return text.erase(text.find_last_not_of(" \t\n") + 1);
}

InterruptGuard::InterruptGuard() {
  g_interrupted = false;
  struct sigaction action{};
  action.sa_handler = [](int) { g_interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
}

InterruptGuard::~InterruptGuard() { std::signal(SIGINT, SIG_DFL); }

bool InterruptGuard::interrupted() const { return g_interrupted; }

ProgressBar::ProgressBar(const Common& common, Unit unit)
    : visible_(!common.quiet && isatty(STDERR_FILENO) != 0), unit_(unit) {}

ProgressBar::~ProgressBar() {
  if (!stage_.empty()) std::fputs("\r\033[K", stderr);
}

Progress ProgressBar::callback() {
  return [this](std::string_view stage, uint64_t done, uint64_t total) {
    if (guard_.interrupted()) throw Cancelled();
    if (visible_ && total > 0) draw(stage, done, total);
  };
}

void ProgressBar::draw(std::string_view stage, uint64_t done, uint64_t total) {
  const auto now = std::chrono::steady_clock::now();
  if (stage != stage_) {
    stage_ = stage;
    started_ = now;
  } else if (now - drawn_ < std::chrono::milliseconds(100)) {
    return;
  }
  drawn_ = now;
  constexpr uint64_t kWidth = 24;
  std::string line = fmt::format("{:.24} [{:<{}}] {:3}%", printable(stage),
                                 std::string(kWidth * std::min(done, total) / total, '='), kWidth, 100 * done / total);
  if (const double seconds = std::chrono::duration<double>(now - started_).count(); seconds > 0.2 && done > 0) {
    const double rate = static_cast<double>(done) / seconds;
    if (unit_ == Unit::Bytes) line += "  " + human_bytes(rate) + "/s";
    line += fmt::format("  {:.0f} s left", static_cast<double>(total - std::min(done, total)) / rate);
  }
  std::fputs(("\r\033[K" + line).c_str(), stderr);
}

}  // namespace lfm::cli
