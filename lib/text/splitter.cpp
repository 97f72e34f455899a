#include "lib/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "formats/error.h"
#include "formats/limits.h"
#include "lib/text/split_pattern.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

Error pattern_error(const std::string& where, int code) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(code, message, sizeof message);
  return {where, std::string("the tokenizer's split pattern fails: ") + reinterpret_cast<const char*>(message),
          "Use the model's original tokenizer.json"};
}

}  // namespace

struct Splitter::Scratch {
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match{pcre2_match_data_create(1, nullptr),
                                                                       pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context{pcre2_match_context_create(nullptr),
                                                                               pcre2_match_context_free};
};

Splitter::Splitter(const std::vector<std::string>& patterns, std::string where) : where_(std::move(where)) {
  for (const std::string& original : patterns) {
    const std::string pattern = translate_split_pattern(original, where_);
    int error = 0;
    PCRE2_SIZE offset = 0;
    constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    pcre2_code* code = pcre2_compile(units(pattern), pattern.size(), kOptions, &error, &offset, nullptr);
    if (code == nullptr) throw pattern_error(where_, error);
    patterns_.emplace_back(code, pcre2_code_free);
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  }
}

void Splitter::split(std::string_view text, const Visitor& visit) const {
  Scratch scratch;
  pcre2_set_match_limit(scratch.context.get(), limits::kSplitSteps);
  split_from(0, text, scratch, visit);
}

void Splitter::split_from(size_t level, std::string_view text, Scratch& scratch, const Visitor& visit) const {
  if (text.empty()) return;
  if (level == patterns_.size()) return visit(text);
  const PCRE2_SIZE* found = pcre2_get_ovector_pointer(scratch.match.get());
  size_t at = 0;
  for (size_t from = 0; from < text.size();) {
    const int status = pcre2_match(patterns_[level].get(), units(text), text.size(), from, PCRE2_NO_UTF_CHECK,
                                   scratch.match.get(), scratch.context.get());
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) throw pattern_error(where_, status);
    const size_t begin = found[0], end = found[1];
    split_from(level + 1, text.substr(at, begin - at), scratch, visit);
    split_from(level + 1, text.substr(begin, end - begin), scratch, visit);
    from = at = end;
    // An empty match cuts the text too, and the search goes on one character later.
    if (begin == end && end < text.size()) from += unicode::first(text.substr(end)).bytes;
  }
  split_from(level + 1, text.substr(at), scratch, visit);
}

}  // namespace lfm
