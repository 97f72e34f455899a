// One sequence of tokens being run through a model.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lib/run/backend.h"

namespace lfm {

class Session {
 public:
  /// Takes the logits of consecutive tokens, a row for each. `first` counts from the start of what was fed.
  using LogitsSink = std::function<void(int64_t first, std::span<const float> rows)>;

  /// `program` is a whole model. It and the pool outlive the session.
  Session(const Program& program, Precision precision, Compute compute)
      : Session(make_backend(program, precision, compute)) {}
  explicit Session(std::unique_ptr<Backend> backend);

  const Program& program() const { return program_; }
  const std::vector<TokenId>& tokens() const { return tokens_; }

  /// Makes a new id, past the vocabulary, for each row. Feeding one puts its row in place of a token's embedding.
  std::vector<TokenId> add_embeddings(std::span<const float> rows, TokenId stand_in);
  /// The `stand_in` of such an id. Any other is itself.
  TokenId in_vocabulary(TokenId token) const;

  /// Appends tokens, and returns the logits that follow the last. They are valid until the next call.
  std::span<const float> feed(std::span<const TokenId> tokens, const Progress& progress = {});

  /// Appends tokens, and hands the logits that follow each one to `sink`, some rows at a time.
  void feed_all(std::span<const TokenId> tokens, const LogitsSink& sink, const Progress& progress = {});

  /// Remembers this point, so that `rewind` can come back to it, or to just before it, from any distance.
  void mark();

  /// Forgets all tokens after the first `count`. Only full attention can go back at will, so this may forget more:
  /// see `tokens()`. It is always exact for the last `kRewindDepth` tokens fed, and near the mark.
  void rewind(int64_t count);

 private:
  std::span<float> embed(std::span<const TokenId> batch);
  void append(std::span<const TokenId> batch);
  /// Runs a batch, and returns the logits after each of its last `wanted` tokens.
  std::span<const float> predict(std::span<const TokenId> batch, int64_t wanted);
  template <class Visit>
  void for_each_batch(std::span<const TokenId> tokens, const Progress& progress, const Visit& visit);

  /// The counts of tokens that the mixers' state can go back to.
  struct Reach {
    int64_t earliest = 0, latest = 0;
  };

  const Program& program_;
  std::unique_ptr<Backend> backend_;
  std::vector<TokenId> tokens_;
  int64_t earliest_ = 0;
  Reach marked_;
  std::vector<float> logits_, added_rows_;
  std::vector<TokenId> stand_ins_;
};

}  // namespace lfm
