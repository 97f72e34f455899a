// How SentencePiece vocabularies spell spaces and bytes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lib/text/vocabulary.h"

namespace lfm {

inline constexpr std::string_view kSpaceMark = "▁";
/// The split pattern of a Metaspace pre-tokenizer that splits.
inline constexpr std::string_view kMarkedWords = "▁[^▁]*";

constexpr bool is_metaspace(Spelling spelling) { return spelling >= Spelling::kMetaspaceAlways; }
/// Whether a text's first word gets a space before it.
constexpr bool adds_space(Spelling spelling) {
  return spelling == Spelling::kPrepend || spelling == Spelling::kMetaspaceAlways ||
         spelling == Spelling::kMetaspaceFirst;
}

/// Metaspace's are its values of `prepend_scheme`.
std::string_view name_of(Spelling spelling);
std::optional<Spelling> spelling_named(std::string_view name);

std::string mark_spaces(std::string_view text, bool with_prefix);
std::string unmark_spaces(std::string_view token);

/// The byte of a token such as "<0x0A>".
std::optional<char> byte_named(std::string_view token);

}  // namespace lfm
