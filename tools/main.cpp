#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <tuple>

#include "formats/error.h"
#include "lib/support/progress.h"
#include "quant/targets.h"
#include "tools/command.h"
#include "tools/manual.h"
#include "tools/terminal.h"

namespace lfm::cli {

std::vector<CommandEntry>& commands() {
  static std::vector<CommandEntry> entries;
  return entries;
}

namespace {

constexpr int kCannotBeDone = 2;

/// Weights are run from a mapping, where a failed read is a signal. Outputs are unnamed until whole, so none is harmed.
void end_on_lost_mapping(int /*signal*/) {
  constexpr std::string_view kMessage =
      "error: the model's file shrank or became unreadable while in use. Wait until it is whole, then try again.\n";
  static std::atomic_flag reported;
  while (reported.test_and_set()) pause();
  std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(kCannotBeDone);
}

std::string check_not_negative(const std::string& text) {
  if (text.empty()) return "the value is empty";
  const double value = std::strtod(text.c_str(), nullptr);
  return value >= 0 && std::isfinite(value) ? "" : text + " is not a number of zero or more";
}

/// CLI11 would read 010 as octal.
std::string without_leading_zeros(std::string text) {
  while (text.size() > 1 && text[0] == '0' && text[1] >= '0' && text[1] <= '9') text.erase(0, 1);
  return text;
}

struct Declare {
  CLI::App& app;
  const Argument& argument;

  void operator()(bool* flag) const { app.add_flag(argument.name, *flag, argument.help); }

  template <class T>
  void operator()(T* target) const {
    CLI::Option* option = app.add_option(argument.name, *target, argument.help);
    if (argument.name.starts_with('-')) {
      option->allow_extra_args(false);
    } else {
      option->required();
    }
    if constexpr (std::is_assignable_v<T&, double> && !std::is_same_v<T, std::string>)
      option->transform(without_leading_zeros)->check(check_not_negative);
  }
};

std::vector<CommandPage> pages_of(CLI::App& app) {
  std::vector<CommandPage> pages;
  for (const CommandEntry& entry : commands()) {
    CommandPage& page = pages.emplace_back(CommandPage{entry.name, entry.summary, entry.example});
    for (const CLI::Option* option : app.get_subcommand(entry.name)->get_options()) {
      page.options.push_back({option->get_name(option->get_positional(), true), option->get_description(),
                              option->nonpositional() && option->get_items_expected_max() > 0});
    }
  }
  return pages;
}

Error usage_error(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> extras = app.remaining(true);
  if (app.get_subcommands().empty()) {
    std::vector<std::string> names;
    for (const CommandEntry& entry : commands()) names.push_back(entry.name);
    return {"command line", extras.empty() ? "there is no command" : "'" + extras.front() + "' is no command",
            fmt::format("Choose from {}, or see `lfmtool --help`", fmt::join(names, ", "))};
  }
  const std::string command = app.get_subcommands().front()->get_name(), help = "`lfmtool " + command + " --help`";
  if (dynamic_cast<const CLI::ExtrasError*>(&error) == nullptr) return {"command line", error.what(), "See " + help};
  if (const std::vector<std::string> early = app.remaining(); !early.empty())
    return {"command line", "'" + early.front() + "' stands before the command",
            "Start with `lfmtool " + command + "`"};
  // CLI11's own message lists them backwards.
  return {"command line", fmt::format("{} does not take '{}'", command, fmt::join(extras, " ")), "See " + help};
}

int run(int argc, char** argv) {
  CLI::App app("Inspect, convert, verify and run language models.", "lfmtool");
  app.set_version_flag("--version", LFM_VERSION);
  // CLI11 prints the message of this exception as it is, and ends with success.
  app.add_flag_callback(
         "--manual", [&] { throw CLI::CallForVersion(manual_page(pages_of(app), LFM_VERSION), 0); },
         "Print the man page")
      ->trigger_on_parse();
  app.add_flag_callback(
         "--completion", [&] { throw CLI::CallForVersion(bash_completion(pages_of(app)), 0); },
         "Print completions for bash")
      ->trigger_on_parse();
  app.require_subcommand(1);
  Common common;
  std::string device = "auto";
  std::ranges::sort(commands(), {}, &CommandEntry::name);
  for (const CommandEntry& entry : commands()) {
    CLI::App& sub = *app.add_subcommand(entry.name, entry.summary);
    sub.footer("Example:\n  " + entry.example);
    for (const Argument& argument : entry.command->arguments()) std::visit(Declare{sub, argument}, argument.target);
    sub.add_flag("--json", common.json, "Print the result as JSON");
    sub.add_flag("--quiet", common.quiet, "Print no progress or notes");
    sub.add_option("--threads", common.threads, "Threads to use (default: every available CPU)")
        ->transform(without_leading_zeros)
        ->check(CLI::Range(1, 1024));
    sub.add_option("--device", device, "Where to compute (auto is the CPU)")
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    throw usage_error(app, error);
  }
  common.device = device == "cuda" ? Device::Cuda : Device::Cpu;
  require_device(common.device);
  if (const char* forced = std::getenv("LFMTOOL_SIMD");
      forced != nullptr && *forced != '\0' && !force_instruction_set(forced)) {
    throw Error("LFMTOOL_SIMD", fmt::format("this CPU has no '{}' kernels", forced),
                fmt::format("Choose from {}", fmt::join(instruction_sets(), ", ")));
  }
  const auto chosen = std::ranges::find(commands(), app.get_subcommands().front()->get_name(), &CommandEntry::name);
  const Outcome outcome = chosen->command->run(common);
  flush_output();
  return static_cast<int>(outcome);
}

}  // namespace
}  // namespace lfm::cli

int main(int argc, char** argv) {
  using namespace lfm::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit then fails the write, which has a message.
  std::signal(SIGBUS, end_on_lost_mapping);
  try {
    return run(argc, argv);
  } catch (const lfm::Cancelled&) {
    print_error("interrupted");
    return 128 + SIGINT;
  } catch (const std::bad_alloc&) {
    print_error("out of memory. Free some, or use a smaller model or context.");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return kCannotBeDone;
}
