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

  /// `text` after a mark for each image, unless it has marks of its own. Throws if those are too many or too few.
  std::string marked(const std::string& text) const;
  /// `prompt` with the images, in turn, in place of the first marks. Later ones are text.
  std::vector<TokenId> expand(std::span<const TokenId> prompt) const;

 private:
  Error miscount(int64_t marks) const;

  const Vision& vision_;
  const Tokenizer& tokenizer_;
  Session& session_;
  TokenId mark_;
  std::vector<std::vector<TokenId>> images_;
};

}  // namespace lfm
