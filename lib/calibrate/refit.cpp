#include "lib/calibrate/refit.h"

#include <algorithm>

#include "lib/calibrate/layer.h"
#include "lib/calibrate/metric.h"
#include "lib/calibrate/moments.h"
#include "lib/model/rescale.h"
#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// How far each matrix is fitted toward the source's outputs, rather than toward its own on the same inputs.
constexpr float kPull = 0.5F;
/// A tied embedding is also looked up, and there every column's error counts.
constexpr float kPlainShareOfTied = 1;

std::vector<float> difference(std::vector<float> wanted, std::span<const float> found) {
  cpu::add_scaled(found.data(), -1, std::ssize(wanted), wanted.data());
  return wanted;
}

/// The moments of one kind of input, by expert.
struct Inputs {
  std::map<int32_t, Moments> moments;
  /// Whether the misses are those of the inputs, or else of the one matrix's outputs.
  bool misses_inputs;
};

/// One output, and the text as its finished layers leave it.
class Fitter {
 public:
  Fitter(const Types& types, std::function<void(const Weight&)> deliver, Compute compute, std::function<void()> tick)
      : types_(types), deliver_(std::move(deliver)), compute_(compute), pool_(compute.pool), tick_(std::move(tick)) {}

  void start(const Model& model, States embedded) {
    states_ = std::move(embedded);
    leeway_ = static_cast<float>(calibration_leeway(model, [&](const Weight& weight) {
      const auto type = types_.find({weight.layer, weight.role});
      return type == types_.end() ? Type::F32 : type->second;
    }));
  }

  /// `before` and `after` are the source's states around the step.
  void fit_step(Model model, int layer, const StepInputs& inputs, const States& before, const States& after) {
    {
      const LayerRunner runner(model, layer, compute_);
      Inputs read{{}, true};
      const std::vector<Weight> weights = weights_reading(model, layer, inputs.normed);
      if (std::ranges::any_of(weights, is_expert, &Weight::role)) {
        observe(runner, inputs.step, inputs.normed, read);
      } else {
        add_normed(runner, inputs.step, before, model.settings.hidden, read.moments[kShared]);
      }
      fit_all(model, weights, read);
    }
    const LayerRunner runner(model, layer, compute_);
    const std::vector<Weight> last = weights_reading(model, layer, inputs.inner);
    if (runner.adds_product(inputs.step)) return fit_adder(model, runner, inputs, last.front(), after);
    Inputs written{{}, false};
    observe(runner, inputs.step, inputs.inner, written);
    fit_all(model, last, written);
    const LayerRunner finished(model, layer, compute_);
    for (std::vector<float>& state : states_) {
      tick_();
      finished.run(inputs.step, state);
    }
  }

  void fit_ends(Model model, const LayerRunner& head, const States& last) {
    std::vector<Weight> heads = {{Role::Head, kNoLayer, model.head()}};
    const Weight embedding{Role::Embedding, kNoLayer, *model.find(Role::Embedding)};
    const bool tied = model.find(Role::Head) == nullptr && !types_.contains({kNoLayer, Role::Head});
    Inputs none{{}, false}, read{{}, !tied};
    if (tied) heads = {embedding};
    if (!tied) fit_all(model, {embedding}, none);
    add_normed(head, 0, last, model.settings.hidden, read.moments[kShared], !tied);
    fit_all(model, heads, read);
  }

 private:
  void add_normed(const LayerRunner& runner, size_t step, const States& wanted, int64_t width, Moments& moments,
                  bool pulls = true) {
    for (size_t window = 0; window < states_.size(); ++window) {
      tick_();
      const std::vector<float> rows = runner.normed(step, states_[window]);
      moments.add(rows, width, pulls ? difference(runner.normed(step, wanted[window]), rows) : std::vector<float>(),
                  pool_);
    }
  }

  void observe(const LayerRunner& runner, size_t step, Input wanted, Inputs& into) {
    for (std::vector<float> state : states_) {
      tick_();
      runner.run(step, state, [&](Input input, int32_t expert, std::span<const float> rows, int64_t columns) {
        if (input == wanted) into.moments[expert].add(rows, columns, {}, pool_);
      });
    }
  }

  /// For a matrix whose product is added to the state as it is. The step runs with that matrix unrounded, and what the
  /// state then lacks of the source's is the matrix's to mend. Its inputs are kept, so that the step need not run
  /// again.
  void fit_adder(Model& model, const LayerRunner& runner, const StepInputs& inputs, const Weight& weight,
                 const States& wanted) {
    const int64_t rows = weight.tensor.rows(), columns = weight.tensor.row_length();
    Inputs written{{}, false};
    std::vector<std::vector<std::byte>> kept;
    std::vector<float> values;
    for (size_t window = 0; window < states_.size(); ++window) {
      tick_();
      runner.run(inputs.step, states_[window], [&](Input input, int32_t, std::span<const float> seen, int64_t) {
        if (input == inputs.inner) values.assign(seen.begin(), seen.end());
      });
      written.moments[kShared].add(values, columns, difference(wanted[window], states_[window]), pool_);
      encode({Type::BF16}, values, kept.emplace_back(bytes_for(Type::BF16, values.size())));
    }
    fit_all(model, {weight}, written);
    Dense change = read_rows(*model.find(weight.role, weight.layer), 0, rows, pool_);
    change.values = difference(std::move(change.values), read_rows(weight.tensor, 0, rows, pool_).values);
    for (size_t window = 0; window < states_.size(); ++window) {
      tick_();
      const int64_t tokens = std::ssize(states_[window]) / rows;
      values.resize(tokens * columns);
      decode(Type::BF16, kept[window], values);
      add_product({states_[window].data(), tokens, rows, rows}, {values.data(), tokens, columns, columns},
                  change.view(), {.rounded = true}, pool_);
    }
  }

  /// Puts each of `weights` that has a type into `model`, rounded.
  void fit_all(Model& model, const std::vector<Weight>& weights, Inputs& inputs) {
    struct Fitting {
      Metric metric;
      Dense misses;
    };
    std::map<int32_t, Fitting> fittings;
    for (Weight weight : weights) {
      const auto type = types_.find({weight.layer, weight.role});
      if (type == types_.end()) continue;
      weight.tensor = rewritten(weight, type->second, pool_, [&](const WeightRows& rows) {
        tick_();
        if (!fittings.contains(rows.expert)) {
          Moments::Sums sums = std::move(inputs.moments[rows.expert]).finish(pool_);
          fittings.emplace(rows.expert, Fitting{{std::move(sums.products), rows.values.columns, sums.tokens,
                                                 weight.role == Role::Embedding ? kPlainShareOfTied : 0, pool_},
                                                std::move(sums.misses)});
        }
        const Fitting& fitting = fittings.at(rows.expert);
        fitting.metric.fit(rows.values,
                           {pull_on(rows.values, rows.first, fitting.misses, inputs.misses_inputs), leeway_},
                           type->second, rows.bytes, pool_);
      });
      deliver_(weight);
      replace(model, weight.layer, weight.role, weight.tensor);
    }
  }

  Dense pull_on(const Dense& values, int64_t first_row, const Dense& misses, bool of_inputs) const {
    if (misses.rows == 0) return {};
    Dense pull(values.rows, values.columns);
    if (of_inputs) {
      add_product(pull.view(), values.view(), misses.view().transposed(), {.factor = kPull, .rounded = true}, pool_);
    } else {
      cpu::add_scaled(misses.row(first_row).data(), kPull, std::ssize(pull.values), pull.values.data());
    }
    return pull;
  }

  const Types& types_;
  std::function<void(const Weight&)> deliver_;
  Compute compute_;
  ThreadPool& pool_;
  std::function<void()> tick_;
  States states_;
  float leeway_ = 0;
};

/// The model with a layer's matrices computed once and held in BF16, which runs fastest and is all but exact.
Model with_layer_held(Model model, int layer, ThreadPool& pool) {
  for (Weight& weight : model.weights) {
    if (weight.layer != layer || !is_quantizable(weight.role)) continue;
    weight.tensor = rewritten(weight, Type::BF16, pool,
                              [](const WeightRows& rows) { encode({Type::BF16}, rows.values.values, rows.bytes); });
  }
  return model;
}

}  // namespace

Activities refit(const Model& source, const Model& rescaled, const Windows& windows, std::span<const Types> outputs,
                 const Deliver& deliver, Watch watch, Compute compute, const Progress& progress) {
  int layer = 0;
  const auto tick = [&] {
    if (progress) progress("calibrating", layer, source.settings.layer_count + 1);
  };
  States states = embed_windows(source, windows, compute.pool);
  std::vector<Fitter> fitters;
  for (size_t i = 0; i < outputs.size(); ++i)
    fitters.emplace_back(
               outputs[i], [&deliver, i](const Weight& weight) { deliver(i, weight); }, compute, tick)
        .start(source, states);

  Activities activities;
  LayerRunner::Observer observer;
  if (watch == Watch::All || source.settings.has(FeedForward::Routed)) {
    observer = [&](Input input, int32_t expert, std::span<const float> rows, int64_t /*columns*/) {
      if (watch == Watch::All || (expert != kShared && input == input_of(Role::ExpertDown)))
        add_activity(source, layer, input, expert, rows, {}, activities);
    };
  }
  for (; layer < source.settings.layer_count; ++layer) {
    const LayerRunner runner(with_layer_read(source, layer), layer, compute);
    const Model held = with_layer_held(rescaled, layer, compute.pool);
    for (const StepInputs& inputs : runner.steps()) {
      const States before = states;
      for (std::vector<float>& state : states) {
        tick();
        runner.run(inputs.step, state, observer);
      }
      for (Fitter& fitter : fitters) fitter.fit_step(held, layer, inputs, before, states);
    }
  }
  if (watch == Watch::All) {
    const LayerRunner source_head(source, kNoLayer, compute);
    for (const std::vector<float>& state : states)
      add_activity(source, kNoLayer, Input::FinalNorm, kShared, source_head.normed(0, state), {}, activities);
  }
  const LayerRunner head(rescaled, kNoLayer, compute);
  for (Fitter& fitter : fitters) fitter.fit_ends(rescaled, head, states);
  return activities;
}

}  // namespace lfm
