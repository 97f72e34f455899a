#include <fmt/format.h>

#include "lib/model/model.h"
#include "lib/text/chat.h"
#include "lib/text/tokenizer.h"
#include "tools/command.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

class Tokenize final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"MODEL", &model_, "A folder, a file, a Hub name or a URL"},
            {"-p,--prompt", &prompt_, "The text (default: standard input)"},
            {"--chat", &chat_, "Put the text into the chat template as a user's turn"}};
  }

  Outcome run(const Common& common) override {
    const Tokenizer tokenizer(load_vocabulary(open_checkpoint(model_)));
    const ChatMessage turn{"user", prompt_ ? *prompt_ : read_standard_input()};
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

const Register<Tokenize> kTokenize("tokenize", "Print the token ids of a text");

}  // namespace
}  // namespace lfm::cli
