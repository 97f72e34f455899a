#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "lib/run/bandwidth.h"
#include "quant/targets.h"
#include "tools/runner.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

class Bench final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"MODEL", &model_, "A folder, a file, a Hub name or a URL"},
            {"-p,--prompt-tokens", &prompt_tokens_, "Tokens in the prefill test; 0 skips it (default: 512)"},
            {"-n,--max-tokens", &new_tokens_, "Tokens in the decode test; 0 skips it (default: 128)"},
            {"--context", &context_, "Tokens that stand before the decode test (default: 1)"},
            {"--repeat", &repeat_, "Runs of each test, of which the median counts (default: 3)"},
            {"--exact", &exact_, "Float32 activations and cache throughout"}};
  }

  Outcome run(const Common& common) override {
    if (repeat_ < 1) throw Error("--repeat", "zero runs measure nothing", "Give 1 or more");
    Runner runner(model_, exact_ ? Precision::Exact : Precision::Fast, common);
    const Settings& settings = runner.program.settings;
    context_ = std::max<int64_t>(context_, 1);
    if (prompt_tokens_ > settings.context || new_tokens_ > settings.context - context_) {
      throw Error(runner.program.where,
                  fmt::format("the test does not fit the model's context of {}", settings.context),
                  "Lower -p, -n or --context");
    }
    std::mt19937 random(0);
    const auto random_tokens = [&](int64_t count) {
      std::vector<TokenId> tokens(count);
      for (TokenId& token : tokens) token = static_cast<TokenId>(random() % settings.vocabulary);
      return tokens;
    };
    // The first pass maps the weights, which is no part of either rate.
    generate(runner.session, random_tokens(std::clamp<int64_t>(prompt_tokens_, 1, 64)), {.max_tokens = 0});

    std::vector<double> prefills, decodes, bandwidths;
    const std::vector<TokenId> context = random_tokens(context_);
    for (int64_t i = 0; i < repeat_ && prompt_tokens_ > 0; ++i) {
      runner.session.rewind(0);
      prefills.push_back(per_second(
          prompt_tokens_, generate(runner.session, random_tokens(prompt_tokens_), {.max_tokens = 0}).prefill_seconds));
    }
    std::optional<BandwidthMeter> meter;
    if (new_tokens_ > 0 && common.device == Device::Cpu) meter.emplace(runner.pool);
    for (int64_t i = 0; i < repeat_ && new_tokens_ > 0; ++i) {
      // Sampled, so that a mixture does not settle on a few experts that stay in the cache.
      const Generation run = generate(runner.session, context,
                                      {.sampling = {.temperature = settings.experts > 0 ? 1.0 : 0.0, .top_k = 40},
                                       .max_tokens = new_tokens_ + 1,
                                       .speculate = false});
      decodes.push_back(per_second(run.decoded_tokens(), run.decode_seconds));
      if (meter) bandwidths.push_back(meter->measure());
    }
    report(runner, prefills, decodes, bandwidths, common);
    return Outcome::Done;
  }

 private:
  void report(Runner& runner, const std::vector<double>& prefills, const std::vector<double>& decodes,
              const std::vector<double>& bandwidths, const Common& common) const {
    const std::string kernels = common.device == Device::Cuda ? "cuda" : active_instruction_set();
    Json result = {{"instruction_set", kernels},
                   {"threads", runner.pool.size()},
                   {"prefill_tokens_per_second", nullptr},
                   {"decode_tokens_per_second", nullptr}};
    std::vector<std::vector<std::string>> rows;
    if (!prefills.empty()) {
      result["prefill_tokens_per_second"] = median(prefills);
      rows.push_back({fmt::format("prefill {}", prompt_tokens_), fmt::format("{:.1f} tokens/s", median(prefills))});
    }
    if (!decodes.empty()) {
      const Settings& settings = runner.program.settings;
      const int64_t positions = context_ + new_tokens_ / 2;
      const int64_t position_bytes = 2 * settings.kv_heads * settings.head_size * (exact_ ? 4 : 2);
      uint64_t bytes = runner.program.bytes_per_token();
      for (const LayerKind& layer : settings.layers) {
        if (layer.mixer == Mixer::Attention) {
          bytes += position_bytes * (layer.windowed ? std::min(positions, settings.window) : positions);
        } else {
          bytes += settings.state_heads * settings.state_size * settings.state_head_size * sizeof(float);
        }
      }
      const double traffic = median(decodes) * bytes;
      result.update({{"decode_tokens_per_second", median(decodes)},
                     {"bytes_per_token", bytes},
                     {"decode_bytes_per_second", traffic}});
      rows.push_back({fmt::format("decode {}", new_tokens_), fmt::format("{:.1f} tokens/s", median(decodes)),
                      fmt::format("{:.1f} GB/s", traffic / 1e9)});
      if (!bandwidths.empty()) {
        const double limit = median(bandwidths);
        result.update({{"read_bytes_per_second", limit}, {"bandwidth_share", traffic / limit}});
        rows.back().back() += fmt::format(", {:.0f}% of the {:.1f} GB/s measured", 100 * traffic / limit, limit / 1e9);
      }
    }
    if (common.json) return print_json(result);
    print_heading(fmt::format("{}: {} threads, {}", runner.checkpoint.location.name, runner.pool.size(), kernels));
    print_table(rows, "lrl");
  }

  std::string model_;
  int64_t prompt_tokens_ = 512, new_tokens_ = 128, context_ = 1, repeat_ = 3;
  bool exact_ = false;
};

const Register<Bench> kBench("bench", "Measure tokens per second", "lfmtool bench model.gguf -p 512 -n 128");

}  // namespace
}  // namespace lfm::cli
