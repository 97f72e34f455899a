#include "lib/calibrate/survey.h"

#include <algorithm>
#include <cmath>

#include "lib/calibrate/kernels.h"
#include "lib/calibrate/layer.h"
#include "lib/calibrate/metric.h"
#include "lib/calibrate/moments.h"
#include "lib/calibrate/scales.h"
#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {
namespace {

constexpr int64_t kObservedWindows = 28, kObservedTokens = 128, kProbeWindows = 4, kProbeTokens = 96;
/// The types are compared on a few rows of each matrix.
constexpr int64_t kComparedRows = 32, kComparedExperts = 2;

/// One matrix's part in a probe.
struct Part {
  WeightKey key;
  /// Each type's loss, as a multiple of the loss with the probe's error.
  std::vector<TypeOption> options;
  /// How far its error alone moves the step's result.
  double disturbance = 1;
};

/// The source with one step's matrices rounded.
struct Probe {
  States states;
  std::vector<Part> parts;
};

/// The squared distance between rows as a share of their size, since a norm comes next, summed over all rows.
double disturbance_of(std::span<const float> change, std::span<const float> right, size_t width) {
  double sum = 0;
  for (size_t at = 0; at < right.size(); at += width)
    sum += sum_of_squares(change.subspan(at, width)) / (sum_of_squares(right.subspan(at, width)) + 1e-30);
  return sum;
}

std::vector<float> inverses_of(std::span<const float> factors) {
  std::vector<float> inverses(factors.size());
  std::ranges::transform(factors, inverses.begin(), [](float factor) { return 1 / factor; });
  return inverses;
}

class Surveyor {
 public:
  Surveyor(const Model& model, const Windows& windows, const SurveyOptions& options, Compute compute)
      : source_(model),
        model_(model),
        options_(options),
        compute_(compute),
        pool_(compute.pool),
        junctions_(junctions_of(model)) {
    Windows observed = spread_over(windows, kObservedWindows);
    for (std::vector<TokenId>& window : observed) window.resize(std::min(std::ssize(window), kObservedTokens));
    observed_ = embed_windows(model, observed, pool_);
    if (!options.sensitivities) return;
    // The probes take the ends of windows, which the rounding has not been fitted to.
    Windows probed = spread_over(windows, kProbeWindows);
    for (std::vector<TokenId>& window : probed)
      window.erase(window.begin() + 1, window.end() - std::min<int64_t>(std::ssize(window) - 1, kProbeTokens - 1));
    reference_ = embed_windows(model, probed, pool_);
    probe_embedding();
  }

  void add_layer(int layer, const std::function<void()>& tick) {
    model_ = with_layer_read(source_, layer);
    const LayerRunner runner(model_, layer, compute_);
    for (const StepInputs& inputs : runner.steps()) {
      Observed observed;
      for (std::vector<float>& state : observed_) {
        tick();
        runner.run(inputs.step, state, [&](Input input, int32_t expert, std::span<const float> rows, int64_t columns) {
          observe(observed, layer, input, expert, rows, columns);
        });
      }
      for (Probe& probe : probes_) {
        tick();
        for (std::vector<float>& state : probe.states) runner.run(inputs.step, state);
      }
      const States before = reference_;
      for (std::vector<float>& state : reference_) runner.run(inputs.step, state);
      Probe probe{reference_};
      for (const Input input : {inputs.normed, inputs.inner}) {
        study(layer, input, observed, [&](const Model& changed, Part part) {
          tick();
          const LayerRunner changed_runner(changed, layer, compute_);
          part.disturbance = 0;
          for (size_t window = 0; window < before.size(); ++window) {
            std::vector<float> change = before[window];
            changed_runner.run(inputs.step, change);
            cpu::add_scaled(reference_[window].data(), -1, std::ssize(change), change.data());
            cpu::add_scaled(change.data(), 1, std::ssize(change), probe.states[window].data());
            part.disturbance += disturbance_of(change, reference_[window], model_.settings.hidden);
          }
          probe.parts.push_back(std::move(part));
        });
      }
      if (!probe.parts.empty()) probes_.push_back(std::move(probe));
    }
  }

  Survey finish(const std::function<void()>& tick) {
    const LayerRunner head(model_, kNoLayer, compute_);
    Observed observed;
    for (const std::vector<float>& state : observed_)
      observe(observed, kNoLayer, Input::FinalNorm, kShared, head.normed(0, state), model_.settings.hidden);
    States right;
    for (const std::vector<float>& state : reference_) right.push_back(head.logits(state));
    Survey result;
    const auto score = [&](const Probe& probe, const LayerRunner& runner) {
      tick();
      const double loss = divergence(right, probe.states, runner);
      double disturbance = 1e-30;
      for (const Part& part : probe.parts) disturbance += part.disturbance;
      for (const Part& part : probe.parts) {
        const double own = loss * part.disturbance / disturbance;
        // A tied embedding takes part twice.
        std::vector<TypeOption>& list = result.options[part.key];
        list.resize(part.options.size());
        for (size_t i = 0; i < list.size(); ++i)
          list[i] = {part.options[i].type, part.options[i].bytes, list[i].loss + own * part.options[i].loss};
      }
    };
    for (const Probe& probe : probes_) score(probe, head);
    study(kNoLayer, Input::FinalNorm, observed, [&](const Model& changed, Part part) {
      score({reference_, {std::move(part)}}, LayerRunner(changed, kNoLayer, compute_));
    });
    // In a record, the head's junction stands first.
    std::ranges::stable_sort(rescalings_, {}, [](const Rescaling& rescaling) { return rescaling.junction.layer; });
    result.calibration = write_calibration(model_, rescalings_);
    return result;
  }

 private:
  struct Seen {
    TokenWeigher weigher;
    Moments moments;
  };
  using Observed = std::map<std::pair<Input, int32_t>, Seen>;
  using TryMatrix = std::function<void(const Model& changed, Part part)>;

  void observe(Observed& observed, int layer, Input input, int32_t expert, std::span<const float> rows,
               int64_t columns) {
    Seen& seen = observed[{input, expert}];
    add_activity(model_, layer, input, expert, rows, seen.weigher.weigh(rows, columns), activities_);
    if (options_.sensitivities) seen.moments.add(rows, columns, {}, pool_);
  }

  /// Chooses the factors for one kind of input, and tries the model with each matrix that reads it rounded.
  void study(int layer, Input input, Observed& observed, const TryMatrix& try_matrix) {
    const std::vector<Weight> weights = weights_reading(model_, layer, input);
    for (const Weight& weight : weights) {
      const WeightKey key{layer, weight.role};
      if (options_.imatrix != nullptr && options_.imatrix->contains(key)) activities_[key] = options_.imatrix->at(key);
    }
    const size_t earlier = rescalings_.size();
    for (const Junction& junction : junctions_) {
      if (junction.layer != layer || junction.input != input) continue;
      if (auto rescaling = choose_factors(model_, junction, activities_, pool_))
        rescalings_.push_back(*std::move(rescaling));
    }
    if (!options_.sensitivities) return;

    std::map<int32_t, Metric> metrics;
    for (const Weight& weight : weights) {
      Part part = part_for(weight);
      if (part.options.empty()) continue;
      const Tensor rounded = rewritten(weight, Type::BF16, pool_, [&](WeightRows rows) {
        const std::vector<float> factors =
            factors_of(weight, std::max(rows.expert, 0), std::span(rescalings_).subspan(earlier));
        if (!metrics.contains(rows.expert))
          metrics.emplace(rows.expert, metric_of(observed[{input, rows.expert}], factors));
        round(rows.values, factors, metrics.at(rows.expert),
              rows.first == 0 && rows.expert < kComparedExperts ? &part.options : nullptr);
        encode({Type::BF16}, rows.values.values, rows.bytes);
      });
      make_relative(part.options);
      Model changed = model_;
      replace(changed, layer, weight.role, rounded);
      try_matrix(changed, std::move(part));
    }
  }

  static Part part_for(const Weight& weight) {
    Part part{{weight.layer, weight.role}};
    for (const Type type : candidate_types(weight.tensor.row_length()))
      part.options.push_back({type, bytes_for(type, weight.tensor.elements()), 0});
    return part;
  }

  void probe_embedding() {
    Part part = part_for({Role::Embedding, kNoLayer, *model_.find(Role::Embedding)});
    if (part.options.empty()) return;
    const int64_t width = model_.settings.hidden;
    States states = reference_;
    for (std::vector<float>& state : states) {
      Dense rows(ConstView{state.data(), std::ssize(state) / width, width, width});
      round(rows, std::vector<float>(width, 1), Metric(width), &part.options);
      state = std::move(rows.values);
    }
    make_relative(part.options);
    probes_.push_back({std::move(states), {std::move(part)}});
  }

  std::vector<float> factors_of(const Weight& weight, int64_t expert, std::span<const Rescaling> rescalings) const {
    std::vector<float> factors(weight.tensor.row_length(), 1);
    for (const Rescaling& rescaling : rescalings) {
      for (int64_t i = 0; i < std::ssize(factors) && rescaling.junction.feeds(weight); ++i)
        factors[i] = rescaling.factors[rescaling.junction.channel_of(model_.settings, expert, i)];
    }
    return factors;
  }

  Metric metric_of(Seen& seen, std::span<const float> factors) const {
    Moments::Sums sums = std::move(seen.moments).finish(pool_);
    const std::vector<float> inverses = inverses_of(factors);
    pool_.for_each(sums.products.rows, [&](int64_t row, int /*thread*/) {
      multiply_each(sums.products.row(row).first(row + 1), inverses.data(), inverses[row]);
    });
    return {std::move(sums.products), std::ssize(factors), sums.tokens, 0, pool_};
  }

  /// The probes use the second smallest type, whose error stands clear of the runner's own.
  static constexpr size_t kProbedType = 1;

  static void make_relative(std::vector<TypeOption>& shares) {
    const double probed = shares[kProbedType].loss;
    for (TypeOption& share : shares) share.loss = probed > 0 ? share.loss / probed : 0;
  }

  /// Gives `values` the probe's error, and adds each type's cost on some of the rows to `costs`.
  void round(Dense& values, std::span<const float> factors, const Metric& metric,
             std::vector<TypeOption>* costs) const {
    Dense scaled = values;
    for (int64_t row = 0; row < scaled.rows; ++row) multiply_each(scaled.row(row), factors.data(), 1);
    std::vector<std::byte> bytes;
    const auto fit = [&](const Dense& rows, Type type) {
      bytes.resize(bytes_for(type, rows.values.size()));
      return metric.fit(rows, {}, type, bytes, pool_);
    };
    if (costs != nullptr) {
      const int64_t count = std::min(kComparedRows, scaled.rows);
      const Dense sample(ConstView{scaled.values.data(), count, scaled.columns, scaled.rows / count * scaled.columns});
      for (TypeOption& option : *costs) option.loss += fit(sample, option.type);
    }
    const Type type = candidate_types(values.columns)[kProbedType];
    fit(scaled, type);
    decode(type, bytes, scaled.values);
    const std::vector<float> inverses = inverses_of(factors);
    for (int64_t row = 0; row < scaled.rows; ++row) multiply_each(scaled.row(row), inverses.data(), 1);
    values = std::move(scaled);
  }

  double divergence(const States& right, const States& states, const LayerRunner& head) const {
    const int64_t width = model_.settings.vocabulary;
    double sum = 0, count = 0;
    for (size_t window = 0; window < states.size(); ++window) {
      const std::vector<float> logits = head.logits(states[window]);
      std::vector<float> each(logits.size() / width);
      pool_.for_each(std::ssize(each), [&](int64_t row, int /*thread*/) {
        each[row] = divergence_of_logits(std::span(right[window]).subspan(row * width, width),
                                         std::span(logits).subspan(row * width, width));
      });
      // The first positions have next to no context, unlike almost any that the model will meet.
      for (size_t row = each.size() / 8; row < each.size(); ++row, ++count) sum += each[row];
    }
    return std::max(sum / count, 1e-9);
  }

  const Model& source_;
  Model model_;  ///< With the present layer in memory.
  const SurveyOptions& options_;
  Compute compute_;
  ThreadPool& pool_;
  std::vector<Junction> junctions_;

  States observed_, reference_;
  std::vector<Probe> probes_;
  Activities activities_;
  std::vector<Rescaling> rescalings_;
};

}  // namespace

Survey survey(const Model& model, const Windows& windows, const SurveyOptions& options, Compute compute,
              const Progress& progress) {
  Surveyor surveyor(model, windows, options, compute);
  int layer = 0;
  const auto tick = [&] {
    if (progress) progress("surveying", layer, model.settings.layer_count + 1);
  };
  for (; layer < model.settings.layer_count; ++layer) surveyor.add_layer(layer, tick);
  return surveyor.finish(tick);
}

}  // namespace lfm
