#include <fmt/format.h>

#include <algorithm>

#include "lib/model/model.h"
#include "lib/text/chat.h"
#include "lib/text/tokenizer.h"
#include "tools/command.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

/// A tokenizer in a file of its own needs no weights beside it.
Vocabulary vocabulary_at(const Location& location) {
  const auto is_gguf = [](const FileEntry& file) { return file.path.ends_with(".gguf"); };
  const auto is_tokenizer = [](const FileEntry& file) {
    return file.path == "tokenizer.json" || file.path.ends_with("tokenizer.pkl");
  };
  const FileSet& files = *location.files;
  if (location.file == "tokenizer.json" ||
      (location.file.empty() && location.selector.empty() && std::ranges::any_of(files.list(), is_tokenizer) &&
       std::ranges::none_of(files.list(), is_gguf))) {
    return vocabulary_from_files(assets_in(location.files), files.name());
  }
  Findings findings;
  const Checkpoint checkpoint = open_checkpoint(location, findings);
  findings.throw_first_error();
  return load_vocabulary(checkpoint);
}

class Tokenize final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"MODEL", &model_, "A folder, a file, a Hub name or a URL"},
            {"-p,--prompt", &prompt_, "The text (default: standard input)"},
            {"--chat", &chat_, "Put the text into the chat template as a user's turn"}};
  }

  Outcome run(const Common& common) override {
    const Tokenizer tokenizer(vocabulary_at(locate(model_)));
    for (const std::string& note : tokenizer.vocabulary().notes) print_warning(note + ".");
    const ChatMessage turn{"user", prompt_ ? *prompt_ : chat_ ? read_turn() : read_standard_input()};
    const std::vector<TokenId> ids =
        chat_ ? tokenizer.encode_plain(render_chat(tokenizer.vocabulary(), std::span(&turn, 1)))
              : tokenizer.encode(turn.content);
    // Formatted directly: a document of millions of ids would cost more than tokenizing them.
    if (common.json) {
      fmt::print("{{\"ids\": [{}]}}\n", fmt::join(ids, ", "));
    } else {
      fmt::print("{}\n", fmt::join(ids, " "));
    }
    return Outcome::Done;
  }

 private:
  std::string model_;
  std::optional<std::string> prompt_;
  bool chat_ = false;
};

const Register<Tokenize> kTokenize("tokenize", "Print the token ids of a text",
                                   "lfmtool tokenize model.gguf -p 'Hello, world'");

}  // namespace
}  // namespace lfm::cli
