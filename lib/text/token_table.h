// Fills a vocabulary's table of tokens, whose ids may come in any order and with gaps.
#pragma once

#include <string>
#include <string_view>

#include "lib/text/vocabulary.h"

namespace lfm {

/// Refuses an id that holds another token. Ids that are skipped stay without a name until `name_placeholders`.
void place_token(Vocabulary& vocabulary, int64_t id, std::string_view text, TokenType type);
void name_placeholders(Vocabulary& vocabulary, size_t from);

/// Puts an added token at `id`, with placeholders for any ids skipped. Refuses an id that holds another token.
void add_token(Vocabulary& vocabulary, int64_t id, std::string_view text, bool special, const AddedTokenRules& rules);

/// The name of an id that has no token.
std::string placeholder_token(int64_t id);

}  // namespace lfm
