// What a subcommand is. CLI11 stays behind this header, because it is slow to compile.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lib/run/device.h"

namespace lfm::cli {

/// The exit statuses. A job that cannot be done throws instead, which gives status 2.
enum class Outcome { Done = 0, Failed = 1 };

/// Options that every command takes.
struct Common {
  bool json = false;
  bool quiet = false;
  int threads = 0;  ///< Zero for every available CPU.
  Device device = Device::Cpu;
};

struct Argument {
  /// "SOURCE" for a required positional, otherwise as in "-o,--output".
  std::string name;
  /// A `bool` makes a flag. Numbers must not be negative. The value that is there beforehand is the default.
  std::variant<bool*, std::string*, std::optional<std::string>*, std::vector<std::string>*, int64_t*,
               std::optional<int64_t>*, std::optional<double>*>
      target;
  std::string help;
};

class Command {
 public:
  virtual ~Command() = default;
  virtual std::vector<Argument> arguments() = 0;
  virtual Outcome run(const Common& common) = 0;
};

struct CommandEntry {
  std::string name, summary, example;
  std::unique_ptr<Command> command;
};
std::vector<CommandEntry>& commands();

/// One of these at namespace scope adds a command to the program.
template <class Kind>
struct Register {
  Register(const char* name, const char* summary, const char* example) {
    commands().push_back({name, summary, example, std::make_unique<Kind>()});
  }
};

}  // namespace lfm::cli
