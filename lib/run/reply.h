// Turns a stream of token pieces into text that can be shown as it comes.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace lfm {

/// Never splits a UTF-8 character, and tells a reasoning model's thinking from its answer.
class Reply {
 public:
  using Show = std::function<void(std::string_view text, bool is_thinking)>;

  /// The reply starts as thinking if `prompt` ends inside a <think>. Without `finds_thinking`, all is answer.
  Reply(std::string_view prompt, bool finds_thinking, Show show = {});

  void add(std::string_view piece);
  /// Releases what was held back.
  void finish();

  const std::string& thinking() const { return thinking_; }
  const std::string& answer() const { return answer_; }
  bool is_thinking() const { return state_ == State::Thinking; }

 private:
  enum class State { Undecided, Thinking, AfterThinking, Answering };

  void release(size_t count);

  State state_;
  Show show_;
  std::string held_, thinking_, answer_;
};

}  // namespace lfm
