// A tokenizer and its chat settings as plain data, and its two stored forms: Hugging Face files and GGUF keys.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lfm {

class GgufMetadata;

using TokenId = int32_t;

/// The values are GGUF's. Unknown, control and user-defined tokens are "added": plain text, found before any splitting.
enum class TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

constexpr bool is_added(TokenType type) { return type >= TokenType::kUnknown && type <= TokenType::kUserDefined; }

/// How an added token is found in text. The fields are those of `tokenizer.json`.
struct AddedTokenRules {
  bool lstrip = false;
  bool rstrip = false;
  bool single_word = false;
  bool normalized = false;

  bool operator==(const AddedTokenRules&) const = default;
};

/// How tokens spell text. All but the first are SentencePiece's way: characters stand for themselves, "▁" for a space
/// and "<0x0A>" for a byte of a character without a token. They differ in where a "▁" is put before the text.
enum class Spelling : uint8_t {
  kByteLevel,        ///< "Ġthe".
  kPrepend,          ///< By the normalizer, at the start and after each added token. llama.cpp does the same.
  kReplace,          ///< Nowhere; the normalizer only replaces spaces.
  kMetaspaceAlways,  ///< At the start and after each added token, unless a space is there.
  kMetaspaceFirst,   ///< At the start, unless a space is there.
  kMetaspaceNever,
};

struct Vocabulary {
  Spelling spelling = Spelling::kByteLevel;
  /// By id. Placeholders at the end are left out.
  std::vector<std::string> tokens;
  std::vector<TokenType> types;
  /// "left right", in rank order.
  std::vector<std::string> merges;
  /// Only for added tokens that set any.
  std::map<TokenId, AddedTokenRules> added_rules;
  /// Regular expressions. Each in turn cuts the text into its matches and the gaps between them.
  std::vector<std::string> split;
  /// A piece that is a token already is not built up from merges.
  bool ignore_merges = false;
  bool nfc = false;
  /// Added tokens are found in rendered chats, but are ordinary text to `Tokenizer::encode`.
  bool added_only_in_chats = false;
  bool add_bos = false;
  bool add_eos = false;
  std::optional<TokenId> bos, eos, pad, unk;
  /// Everything that ends a turn, `eos` first.
  std::vector<TokenId> stop_ids;
  /// Empty if the model has none.
  std::string chat_template;
  /// Further templates by name, such as "tool_use".
  std::map<std::string, std::string> named_templates;

  /// Names the source in messages.
  std::string where;
  /// Oddities seen while loading, a sentence each. A correct model has none.
  std::vector<std::string> notes;

  bool is_sentence_piece() const { return spelling != Spelling::kByteLevel; }

  /// Leaves `where` and `notes` aside.
  bool operator==(const Vocabulary& other) const;
};

/// Gives the content of one of a model's small files, or nothing if it has no such file.
using AssetReader = std::function<std::optional<std::string>(const std::string& file_name)>;

Vocabulary vocabulary_from_files(const AssetReader& read, const std::string& where);
Vocabulary vocabulary_from_gguf(const GgufMetadata& metadata);

/// Sets the `tokenizer.*` keys, with one token for each of `embedding_rows`. Refuses what llama.cpp would split
/// wrongly.
void write_vocabulary(const Vocabulary& vocabulary, int64_t embedding_rows, std::string_view architecture,
                      GgufMetadata& metadata);

/// The merges in a form that two containers of one tokenizer agree on. A GGUF keeps only scores for SentencePiece.
std::vector<std::string> comparable_merges(const Vocabulary& vocabulary);

/// The files from which transformers loads this tokenizer, by name.
std::map<std::string, std::string> vocabulary_files(const Vocabulary& vocabulary);

}  // namespace lfm
