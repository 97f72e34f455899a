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

struct Vocabulary {
  /// By id. Normal tokens are spelt in the byte-level alphabet ("Ġthe"). Placeholders at the end are left out.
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

/// The files from which transformers loads this tokenizer, by name.
std::map<std::string, std::string> vocabulary_files(const Vocabulary& vocabulary);

}  // namespace lfm
