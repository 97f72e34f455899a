#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "formats/local_file.h"
#include "formats/output_file.h"
#include "lib/model/projector.h"
#include "lib/model/source_guard.h"
#include "lib/run/pictures.h"
#include "lib/run/reply.h"
#include "lib/text/chat.h"
#include "lib/text/tokenizer.h"
#include "tools/paths.h"
#include "tools/runner.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

/// Thinking goes to standard error, so that standard output holds the answer alone.
void show(std::string_view text, bool is_thinking, const Common& common) {
  if (!is_thinking) {
    fmt::print("{}", isatty(STDOUT_FILENO) != 0 ? printable(text, true) : std::string(text));
    flush_output();
  } else if (!common.quiet) {
    const bool dim = has_colour(STDERR_FILENO);
    fmt::print(stderr, "{}{}{}", dim ? "\033[2m" : "", printable(text, true), dim ? "\033[0m" : "");
  }
}

class Run final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"MODEL", &model_, "A folder, a file, a Hub name or a URL"},
            {"-p,--prompt", &prompt_,
             "The prompt, or - for standard input (default: a chat on a terminal, else standard input)"},
            {"-n,--max-tokens", &max_tokens_, "The most tokens in an answer (default: 4096)"},
            {"--image", &image_paths_,
             "A JPEG or PNG for the first turn, before its text or where it says <image>; may be repeated"},
            {"--mmproj", &projector_, "A GGUF's vision file (default: the one beside it)"},
            {"--system", &system_, "A system prompt"},
            {"--chat", &chat_, "Take each line of standard input as a turn, even where it is not a terminal"},
            {"--raw", &raw_, "Continue the text as it is, without the chat template"},
            {"--temperature", &overrides_.temperature, "0 is greedy (default: the model's, else 0)"},
            {"--top-k", &overrides_.top_k, "Sample among this many tokens; 0 for all"},
            {"--top-p", &overrides_.top_p, "Sample among the tokens that make up this share"},
            {"--min-p", &overrides_.min_p, "Drop tokens below this share of the likeliest"},
            {"--repetition-penalty", &overrides_.repetition_penalty, "1 for none"},
            {"--seed", &seed_, "For repeatable sampling"},
            {"--ignore-eos", &ignore_eos_, "Keep going past stop tokens"},
            {"--no-speculation", &no_speculation_, "Decode strictly one token in each pass"},
            {"--exact", &exact_, "Float32 activations and cache throughout"},
            {"--logits", &logits_path_, "Write float32 logits to this file, one row for each position of the prompt"},
            {"--force", &force_, "Let --logits replace an existing file"}};
  }

  Outcome run(const Common& common) override {
    const bool converses = chat_ || (!prompt_ && isatty(STDIN_FILENO) != 0);
    if (converses && (raw_ || logits_path_))
      throw Error("command line", "--raw and --logits need one prompt, not a chat", "Add -p TEXT");
    if (raw_ && system_) throw Error("--system", "a raw prompt has no turns", "Leave out --raw or --system");
    if (overrides_.top_p > 1.0 || overrides_.min_p > 1.0 || overrides_.repetition_penalty == 0.0) {
      throw Error("command line", "--top-p and --min-p run from 0 to 1, and --repetition-penalty is above 0",
                  "Correct the value");
    }
    if (projector_ && image_paths_.empty())
      throw Error("--mmproj", "there is no image to use it for", "Add --image FILE");
    const Precision precision = exact_ ? Precision::Exact : logits_path_ ? Precision::Standard : Precision::Fast;
    runner_.emplace(model_, precision, common, !image_paths_.empty());
    tokenizer_.emplace(load_vocabulary(runner_->checkpoint));
    for (const std::string& note : tokenizer_->vocabulary().notes) print_warning(note + ".");
    if (!raw_ && !converses && !system_ && tokenizer_->vocabulary().chat_template.empty()) {
      print_note(common, "the model has no chat template, so it continues the text as with --raw");
      raw_ = true;
    }
    if (!image_paths_.empty()) read_images(precision, common);
    sampling_.apply(load_sampling(runner_->checkpoint));
    sampling_.apply(overrides_);
    if (sampling_.temperature == 0 && !overrides_.temperature &&
        (overrides_.top_k || overrides_.top_p || overrides_.min_p)) {
      print_warning("the model is run greedily, so --top-k, --top-p and --min-p have no effect. Add --temperature.");
    }
    sampling_.seed = seed_.value_or(std::random_device()());
    if (system_) messages_.push_back({"system", *system_});
    if (converses) {
      converse(common);
    } else {
      answer(read_prompt(), common);
    }
    return Outcome::Done;
  }

 private:
  void read_images(Precision precision, const Common& common) {
    Model& model = runner_->model;
    Findings findings;
    attach_projector(runner_->checkpoint, model, projector_ ? std::optional(locate(*projector_)) : std::nullopt,
                     findings);
    findings.throw_first_error();
    print_findings(common, findings);
    if (!model.vision) {
      throw Error(model.where, "there is no vision tower that lfmtool can run",
                  runner_->checkpoint.container == Container::Gguf ? "Name the model's mmproj file with --mmproj"
                                                                   : "Leave out --image");
    }
    if (logits_path_) check_logits_path();
    pictures_.emplace(*model.vision, *tokenizer_, runner_->session);
    ProgressBar bar(common, ProgressBar::Unit::Items);
    ImageEncoder encoder(*model.vision, precision, runner_->pool, bar.callback());
    const auto started = std::chrono::steady_clock::now();
    for (const std::string& path : image_paths_)
      pictures_->add(encoder.encode(read_image(*open_local_file(path)), bar.callback()));
    image_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  }

  /// Raw text is taken byte for byte, as `tokenize` takes it.
  std::string read_prompt() const {
    if (prompt_ && *prompt_ != "-") return *prompt_;
    if (raw_) return read_standard_input();
    std::string turn = read_turn();
    if (turn.empty() && !pictures_)
      throw Error("standard input", "there is no prompt in it", "Give one, or use -p TEXT");
    return turn;
  }

  void converse(const Common& common) {
    const bool interactive = isatty(STDIN_FILENO) != 0;
    if (interactive) print_note(common, "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D ends the chat");
    if (prompt_ && *prompt_ != "-") answer(*prompt_, common);
    for (std::string line;;) {
      if (interactive) fmt::print(stderr, "> ");
      if (!std::getline(std::cin, line)) return;
      std::istringstream turns{std::string(without_bom(line))};
      for (std::string turn; std::getline(turns, turn, '\r');) take_turn(turn, interactive, common);
    }
  }

  void take_turn(std::string text, bool interactive, const Common& common) {
    text.erase(text.find_last_not_of(" \t") + 1);
    if (text == "/clear") messages_.resize(system_ ? 1 : 0);
    if (text.empty() || text == "/clear") return;
    const size_t turns = messages_.size();
    try {
      answer(text, common);
    } catch (const Cancelled&) {
      messages_.resize(turns);
    } catch (const Error& error) {
      if (!interactive) throw;
      print_error(error.what());
      messages_.resize(turns);
    }
  }

  /// An empty file, such as `mktemp` makes, has nothing to lose.
  void check_logits_path() const {
    std::error_code absent;
    const uint64_t size = std::filesystem::file_size(*logits_path_, absent);
    require_not_source(*logits_path_, runner_->checkpoint);
    for (const std::string& image : image_paths_) {
      if (std::filesystem::equivalent(*logits_path_, image, absent))
        throw Error(*logits_path_, "the output would replace the image", "Choose another name");
    }
    require_file_or_nothing(*logits_path_);
    if (!std::filesystem::exists(*logits_path_)) return;
    if (!force_ && size > 0) throw Error(*logits_path_, "the output already exists", "Add --force to replace it");
  }

  void answer(const std::string& text, const Common& common) {
    const bool is_first = messages_.size() == (system_ ? 1 : 0);
    messages_.push_back({"user", pictures_ && is_first ? pictures_->marked(text) : text});
    const std::string rendered = raw_ ? messages_.back().content : render_chat(tokenizer_->vocabulary(), messages_);
    std::vector<TokenId> prompt = raw_ ? tokenizer_->encode(rendered) : tokenizer_->encode_plain(rendered);
    if (pictures_) prompt = pictures_->expand(prompt);
    Reply reply(rendered, !raw_, [&](std::string_view piece, bool is_thinking) {
      if (!common.json) show(piece, is_thinking, common);
    });
    const InterruptGuard guard;
    GenerateOptions options{.sampling = sampling_, .max_tokens = max_tokens_, .speculate = !no_speculation_};
    ++sampling_.seed;
    if (!ignore_eos_) options.stop_ids = tokenizer_->vocabulary().stop_ids;
    bool opens = !raw_ || text.empty();
    options.on_token = [&](TokenId token) {
      reply.add(tokenizer_->piece(token, std::exchange(opens, false)));
      return !guard.interrupted();
    };
    options.progress = [&](std::string_view, uint64_t, uint64_t) {
      if (guard.interrupted()) throw Cancelled();
    };
    std::optional<OutputFile> logits;
    if (logits_path_) {
      check_logits_path();
      logits.emplace(*logits_path_);
      options.on_prompt_logits = [&](int64_t first, std::span<const float> rows) {
        logits->write(first * runner_->program.settings.vocabulary * sizeof(float), std::as_bytes(rows));
      };
    }
    const Generation generation = generate(runner_->session, prompt, options);
    reply.finish();
    if (logits) logits->commit(true);
    // Bytes that are no UTF-8 become U+FFFD, or every later turn would be refused.
    messages_.push_back({"assistant", Json::parse(dump_json(reply.answer()))});
    report(generation, reply, std::ssize(prompt), common);
  }

  void report(const Generation& generation, const Reply& reply, int64_t prompt_tokens, const Common& common) const {
    const double prefill = per_second(prompt_tokens - generation.reused_tokens, generation.prefill_seconds);
    const double decode = per_second(generation.decoded_tokens(), generation.decode_seconds);
    const double traffic =
        per_second(generation.passes * runner_->program.bytes_per_token(), generation.decode_seconds);
    if (common.json) {
      print_json({{"text", reply.answer()},
                  {"thinking", reply.thinking()},
                  {"ids", generation.ids},
                  {"prompt_tokens", prompt_tokens},
                  {"image_tokens", pictures_ ? pictures_->token_count() : 0},
                  {"image_seconds", image_seconds_},
                  {"reused_tokens", generation.reused_tokens},
                  {"generated_tokens", generation.ids.size()},
                  {"speculated_tokens", generation.accepted_drafts},
                  {"stop_reason", to_string(generation.stop_reason)},
                  {"prefill_tokens_per_second", prefill},
                  {"decode_tokens_per_second", decode}});
    } else if (!reply.answer().ends_with('\n') && max_tokens_ > 0) {
      print_line();
    }
    flush_output();
    if (generation.stop_reason == StopReason::ContextFull) {
      print_warning(fmt::format("the model's context of {} tokens is full. Start a new chat, or shorten the prompt.",
                                runner_->program.settings.context));
    } else if (generation.stop_reason == StopReason::Length && reply.is_thinking() && max_tokens_ > 0) {
      print_warning(
          fmt::format("the model was still thinking at the limit of {} tokens. Raise it with -n.", max_tokens_));
    }
    if (common.quiet || common.json) return;
    const std::string guessed =
        generation.accepted_drafts > 0 ? fmt::format(", {} of them guessed ahead", generation.accepted_drafts) : "";
    const std::string images =
        pictures_ && generation.reused_tokens == 0
            ? fmt::format("images: {} tokens, {:.1f} s. ", pictures_->token_count(), image_seconds_)
            : "";
    fmt::print(stderr, "[{}prompt: {} tokens, {:.0f}/s. answer: {} tokens{}, {:.1f}/s, {:.1f} GB/s{}]\n", images,
               prompt_tokens, prefill, generation.ids.size(), guessed, decode, traffic / 1e9,
               generation.stop_reason == StopReason::Length ? ". stopped by -n" : "");
  }

  std::string model_;
  std::optional<std::string> prompt_, system_, logits_path_, projector_;
  std::vector<std::string> image_paths_;
  int64_t max_tokens_ = 4096;
  std::optional<int64_t> seed_;
  SamplingDefaults overrides_;
  bool chat_ = false, raw_ = false, ignore_eos_ = false, no_speculation_ = false, exact_ = false, force_ = false;

  std::optional<Runner> runner_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Pictures> pictures_;
  double image_seconds_ = 0;
  Sampling sampling_;
  std::vector<ChatMessage> messages_;
};

const Register<Run> kRun("run", "Generate text, or chat", "lfmtool run model.gguf -p 'Why is the sky blue?'");

}  // namespace
}  // namespace lfm::cli
