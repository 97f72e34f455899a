#include "lib/run/pictures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "quant/codec.h"

namespace lfm {

Pictures::Pictures(const Vision& vision, const Tokenizer& tokenizer, Session& session)
    : vision_(vision),
      tokenizer_(tokenizer),
      session_(session),
      mark_(image_token_of(vision, tokenizer.vocabulary())) {}

void Pictures::add(const EncodedImage& image) {
  const std::vector<std::string> markers = markers_of(vision_, image.tiling);
  std::vector<TokenId> ids;
  const auto append = [&](const std::vector<TokenId>& more) { ids.append_range(more); };
  for (size_t i = 0; i < image.crops.size(); ++i) {
    if (!std::isfinite(max_magnitude(image.crops[i]))) {
      throw Error(vision_.where, "the vision tower computes values that are not finite",
                  "Look for damaged weights with `lfmtool check --values`");
    }
    append(tokenizer_.encode_plain(markers[i]));
    append(session_.add_embeddings(image.crops[i], mark_));
  }
  append(tokenizer_.encode_plain(markers.back()));
  images_.push_back(std::move(ids));
}

int64_t Pictures::token_count() const {
  int64_t count = 0;
  for (const std::vector<TokenId>& ids : images_) count += std::ssize(ids);
  return count;
}

std::string Pictures::marked(const std::string& text) const {
  const std::string_view mark = vision_.family().image_token;
  if (text.contains(mark)) {
    const std::vector<TokenId> ids = tokenizer_.encode_plain(text);
    if (const int64_t marks = std::ranges::count(ids, mark_); marks != std::ssize(images_)) throw miscount(marks);
    return text;
  }
  std::string marks;
  for (size_t i = 0; i < images_.size(); ++i) marks += mark;
  return marks + text;
}

Error Pictures::miscount(int64_t marks) const {
  return {"the prompt", fmt::format("it has {} {} for {} --image", marks, vision_.family().image_token, images_.size()),
          "Write one for each image, or none to put the images first"};
}

std::vector<TokenId> Pictures::expand(std::span<const TokenId> prompt) const {
  if (const int64_t marks = std::ranges::count(prompt, mark_); marks < std::ssize(images_)) throw miscount(marks);
  std::vector<TokenId> ids;
  auto image = images_.begin();
  for (const TokenId token : prompt) {
    if (token == mark_ && image != images_.end()) {
      ids.insert(ids.end(), image->begin(), image->end());
      ++image;
    } else {
      ids.push_back(token);
    }
  }
  return ids;
}

}  // namespace lfm
