#include "lib/run/reply.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace lfm {
namespace {

constexpr std::string_view kOpen = "<think>", kClose = "</think>";
constexpr const char* kSpace = " \t\r\n";

/// How many bytes at the end of `text` are the start of a character that is not yet whole.
size_t unfinished_character(std::string_view text) {
  for (size_t count = 1; count <= std::min<size_t>(text.size(), 3); ++count) {
    const size_t length = std::countl_one(static_cast<uint8_t>(text[text.size() - count]));
    if (length != 1) return length > count ? count : 0;
  }
  return 0;
}

size_t unfinished_tag(std::string_view text, std::string_view tag) {
  size_t count = tag.size() - 1;
  while (!text.ends_with(tag.substr(0, count))) --count;
  return count;
}

}  // namespace

Reply::Reply(std::string_view prompt, bool finds_thinking, Show show) : show_(std::move(show)) {
  const bool opened = prompt.substr(0, prompt.find_last_not_of(kSpace) + 1).ends_with(kOpen);
  state_ = !finds_thinking ? State::Answering : opened ? State::Thinking : State::Undecided;
}

void Reply::release(size_t count) {
  if (count == 0) return;
  const std::string_view text = std::string_view(held_).substr(0, count);
  (is_thinking() ? thinking_ : answer_) += text;
  if (show_) show_(text, is_thinking());
  held_.erase(0, count);
}

void Reply::add(std::string_view piece) {
  held_ += piece;
  if (state_ == State::Undecided) {
    const size_t start = std::min(held_.find_first_not_of(kSpace), held_.size());
    const std::string_view text = std::string_view(held_).substr(start);
    if (text.size() < kOpen.size() && kOpen.starts_with(text)) return;
    state_ = text.starts_with(kOpen) ? State::Thinking : State::Answering;
    if (is_thinking()) held_.erase(0, start + kOpen.size());
  }
  if (const size_t end = held_.find(kClose); is_thinking() && end != std::string::npos) {
    release(end);
    held_.erase(0, kClose.size());
    state_ = State::AfterThinking;
  }
  if (state_ == State::AfterThinking) {
    held_.erase(0, held_.find_first_not_of(kSpace));
    if (!held_.empty()) state_ = State::Answering;
  }
  release(held_.size() - std::max(unfinished_character(held_), is_thinking() ? unfinished_tag(held_, kClose) : 0));
}

void Reply::finish() { release(held_.size()); }

}  // namespace lfm
