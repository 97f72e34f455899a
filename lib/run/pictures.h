// Puts images into a session's prompts.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/run/image_encoder.h"
#include "lib/run/session.h"
#include "lib/text/tokenizer.h"

namespace lfm {

class Pictures {
 public:
  /// Throws unless the tokenizer has the model's token for an image. All three outlive this object.
  Pictures(const Vision& vision, const Tokenizer& tokenizer, Session& session);

  void add(const EncodedImage& image);
  int64_t token_count() const;

  /// `text` after a mark for each image, unless it has marks of its own.
  std::string marked(const std::string& text) const;
  /// `prompt` with the images, in turn, in place of their marks. Throws unless each has one.
  std::vector<TokenId> expand(std::span<const TokenId> prompt) const;

 private:
  const Vision& vision_;
  const Tokenizer& tokenizer_;
  Session& session_;
  TokenId mark_;
  std::vector<std::vector<TokenId>> images_;
};

}  // namespace lfm
