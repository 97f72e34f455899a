// Cuts text into the pieces within which merges apply.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace lfm {

namespace split_patterns {

inline constexpr std::string_view kLlama3 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
/// LFM2.5's spelling of `kLlama3`.
inline constexpr std::string_view kLlama3Respelt =
    R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s)";
inline constexpr std::string_view kQwen2 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kQwen35 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kEachDigit = R"(\p{N})";
inline constexpr std::string_view kDigitRuns = R"(\p{N}+)";

}  // namespace split_patterns

class Splitter {
 public:
  using Visitor = std::function<void(std::string_view piece)>;

  Splitter(const std::vector<std::string>& patterns, std::string where);

  /// Visits the pieces in order. `text` must be UTF-8.
  void split(std::string_view text, const Visitor& visit) const;

 private:
  struct Scratch;
  void split_from(size_t level, std::string_view text, Scratch& scratch, const Visitor& visit) const;

  std::vector<std::shared_ptr<pcre2_real_code_8>> patterns_;
  std::string where_;
};

}  // namespace lfm
