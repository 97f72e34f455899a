#include "lib/calibrate/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "lib/text/chat.h"
#include "lib/text/unicode.h"
#include "lib/text/windows.h"

namespace lfm {
namespace {

constexpr const char* kDocuments[] = {
#include "prose.inc"
    ,
#include "code.inc"
    ,
#include "languages.inc"
};
constexpr const char* kChats =
#include "chats.inc"
    ;

constexpr std::string_view kDivider = "=====", kUser = ">>> ", kAssistant = "<<< ";
/// Below this, moments say less about a model than its weights do.
constexpr int64_t kFewestTokens = 64;

std::vector<std::vector<ChatMessage>> built_in_chats() {
  std::vector<std::vector<ChatMessage>> chats(1);
  std::istringstream lines(kChats);
  for (std::string line; std::getline(lines, line);) {
    if (line == kDivider) {
      chats.emplace_back();
    } else if (line.starts_with(kUser) || line.starts_with(kAssistant)) {
      chats.back().push_back({line.starts_with(kUser) ? "user" : "assistant", line.substr(kUser.size())});
    } else {
      chats.back().back().content += "\n" + line;
    }
  }
  return chats;
}

}  // namespace

std::string built_in_calibration_text(const Vocabulary& vocabulary) {
  std::string text;
  for (const char* document : kDocuments) {
    std::istringstream lines(document);
    for (std::string line; std::getline(lines, line);) text += (line == kDivider ? "" : line) + "\n";
    text += "\n";
  }
  for (const std::vector<ChatMessage>& chat : built_in_chats()) {
    if (Findings().attempt("template",
                           [&] { text += render_chat(vocabulary, chat, {.add_generation_prompt = false}); }))
      continue;
    for (const ChatMessage& message : chat) text += message.role + ": " + message.content + "\n\n";
  }
  return text;
}

Windows calibration_windows(const Model& model, const Tokenizer& tokenizer, std::string_view text,
                            const std::string& where, int64_t most_tokens) {
  if (const size_t at = unicode::find_invalid(text); at != std::string::npos)
    throw Error(where, fmt::format("byte {} is not UTF-8", at), "Save the text as UTF-8");
  const std::vector<TokenId> ids = tokenizer.encode_plain(unicode::with_unix_newlines(without_bom(text)));
  const int64_t length = std::min({kWindowTokens, model.settings.context, most_tokens});
  const Windows all = cut_windows(tokenizer.vocabulary(), ids, length, std::ssize(ids) + 1);
  Windows windows = token_count(all) <= most_tokens ? all : spread_over(all, most_tokens / length);
  if (token_count(windows) < kFewestTokens) {
    throw Error(where, fmt::format("{} tokens are too few to calibrate on", token_count(windows)),
                "Give some thousands, or use the built-in text");
  }
  return windows;
}

Windows spread_over(const Windows& windows, int64_t count) {
  count = std::min(count, std::ssize(windows));
  Windows chosen;
  for (int64_t i = 0; i < count; ++i) chosen.push_back(windows[(2 * i + 1) * std::ssize(windows) / (2 * count)]);
  return chosen;
}

int64_t token_count(const Windows& windows) {
  int64_t count = 0;
  for (const std::vector<TokenId>& window : windows) count += std::ssize(window);
  return count;
}

}  // namespace lfm
