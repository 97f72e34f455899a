// The man page and shell completion, made from the commands' own descriptions so that they cannot fall behind.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lfm::cli {

struct CommandPage {
  struct Option {
    std::string names;  ///< "SOURCE", or as in "-o,--output".
    std::string help;
    bool takes_value;
  };

  std::string name, summary, example;
  std::vector<Option> options;
};

std::string manual_page(const std::vector<CommandPage>& pages, std::string_view version);
std::string bash_completion(const std::vector<CommandPage>& pages);

}  // namespace lfm::cli
