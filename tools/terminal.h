// Everything that the commands print goes through here, so that text from a file cannot drive the terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.h"
#include "lib/model/findings.h"
#include "lib/support/progress.h"
#include "tools/command.h"

namespace lfm::cli {

/// `text` with control characters, direction overrides and broken UTF-8 spelt out. Line breaks and tabs are kept only
/// with `keep_lines`.
std::string printable(std::string_view text, bool keep_lines = false);

/// One line of the result, made printable.
void print_line(std::string_view text = {});
/// The same, in bold on a terminal.
void print_heading(std::string_view text);
void print_json(const Json& value);
/// Throws if the result could not be written.
void flush_output();

/// One line on standard error.
void print_error(std::string_view text);
void print_warning(std::string_view text);
void print_note(const Common& common, std::string_view text);
/// Warnings, and notes unless `--quiet`.
void print_findings(const Common& common, const Findings& findings);

/// Whether standard output (1) or standard error (2) takes colour.
bool has_colour(int descriptor);

/// `alignment` has an 'l' or 'r' for each column. Rows may be shorter.
void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment, int indent = 2);

/// 1,234,567
std::string grouped(int64_t count);
/// 1.23 GB, in powers of ten.
std::string human_bytes(double bytes);
/// Reads 1500000, 1.5GB or 16GiB.
uint64_t parse_size(const std::string& text, const std::string& option);

/// All of standard input.
std::string read_standard_input();
/// The same as a user's turn, which does not depend on how its file was saved: without a byte order mark, carriage
/// returns, or blanks at its end.
std::string read_turn();

/// While one lives, Ctrl-C sets a flag instead of ending the program. A second Ctrl-C ends it.
class InterruptGuard {
 public:
  InterruptGuard();
  ~InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;

  bool interrupted() const;
};

/// Draws progress on a terminal's standard error, and turns Ctrl-C into `Cancelled`.
class ProgressBar {
 public:
  enum class Unit { Bytes, Items };

  ProgressBar(const Common& common, Unit unit);
  ~ProgressBar();

  /// Valid for as long as the bar lives.
  Progress callback();

 private:
  void draw(std::string_view stage, uint64_t done, uint64_t total);

  InterruptGuard guard_;
  bool visible_;
  Unit unit_;
  std::string stage_;
  std::chrono::steady_clock::time_point started_, drawn_;
};

}  // namespace lfm::cli
