#include "lib/model/lora.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/model/forms.h"
#include "lib/model/lora_config.h"
#include "lib/model/views.h"

namespace lfm {
namespace {

constexpr const char* kConfigName = "adapter_config.json";
constexpr const char* kWeightsName = "adapter_model.safetensors";
constexpr const char* kTemplateFiles[] = {"chat_template.jinja", "chat_template.json",
                                          "additional_chat_templates/tool_use.jinja"};
constexpr std::string_view kPrefix = "base_model.model.";
constexpr const char* kRightBase = "Use the base model that the adapter was trained on";
constexpr const char* kOwnConfig = "Use the adapter_config.json that was saved with these tensors";

/// A low-rank update: `left` [rows, rank] times `right` [rank, columns], times `scale`.
struct Update {
  Tensor left, right;
  float scale;
  /// Fused experts share one `left`, in which this one's columns start at `first` and lie `step` apart.
  int64_t first = 0, step = 1;
};

/// Adds `weights[k]` times row k of `basis` to `row`. Fixed-size runs are what the compiler vectorizes.
void add_rows(std::span<const float> weights, const float* basis, std::span<float> row) {
  constexpr size_t kRun = 32;
  size_t start = 0;
  for (; start + kRun <= row.size(); start += kRun) {
    std::array<float, kRun> sums{};
    for (size_t k = 0; k < weights.size(); ++k) {
      const float* run = basis + k * row.size() + start;
#pragma GCC unroll 32
      for (size_t i = 0; i < kRun; ++i) sums[i] += weights[k] * run[i];
    }
    for (size_t i = 0; i < kRun; ++i) row[start + i] += sums[i];
  }
  for (; start < row.size(); ++start) {
    float sum = 0;
    for (size_t k = 0; k < weights.size(); ++k) sum += weights[k] * basis[k * row.size() + start];
    row[start] += sum;
  }
}

Tensor updated(const Tensor& base, const Update& update) {
  return transform(base, [update](int64_t first_row, std::span<float> values) {
    const int64_t columns = update.right.row_length(), rows = std::ssize(values) / columns;
    const std::vector<float> right = update.right.read_floats();
    std::vector<float> left(rows * update.left.row_length()), weights(update.right.rows());
    update.left.read_floats(first_row, left);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < std::ssize(weights); ++k)
        weights[k] = update.scale * left[row * update.left.row_length() + update.first + k * update.step];
      add_rows(weights, right.data(), values.subspan(row * columns, columns));
    }
  });
}

/// DoRA trains each row's length apart from its direction.
Tensor with_row_lengths(const Tensor& base, const Tensor& lengths) {
  const Tensor column = slice_rows(lengths, 0, {base.rows(), 1});
  return transform(base, [column, columns = base.row_length()](int64_t first_row, std::span<float> values) {
    std::vector<float> wanted(values.size() / columns);
    column.read_floats(first_row, wanted);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const std::span row = values.subspan(i * columns, columns);
      double squares = 0;
      for (const double value : row) squares += value * value;
      const auto factor = static_cast<float>(wanted[i] / std::sqrt(squares));
      for (float& value : row) value *= factor;
    }
  });
}

Tensor with_rows_replaced(const Tensor& base, const std::vector<int64_t>& indices, const Tensor& rows) {
  return transform(base, [indices, rows](int64_t first_row, std::span<float> values) {
    const int64_t columns = rows.row_length();
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      const int64_t start = (indices[i] - first_row) * columns;
      if (start >= 0 && start < std::ssize(values)) rows.read_floats(i, values.subspan(start, columns));
    }
  });
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

class Merger {
 public:
  Merger(const SourcePtr& file, LoraConfig config, Model& model)
      : where_(file->name()), config_(std::move(config)), model_(model) {
    for (Tensor& tensor : read_safetensors(file).tensors) {
      if (!is_plain_float(tensor.type)) refuse("tensor " + tensor.name + " does not hold plain floats");
      std::string name = tensor.name.substr(tensor.name.starts_with(kPrefix) ? kPrefix.size() : 0);
      is_nested_ = is_nested_ || name.starts_with(kNestedPrefix);
      stored_.emplace(std::move(name), Stored{std::move(tensor)});
    }
    if (stored_.empty()) throw Error(where_, "the adapter holds no tensors", "Save it again");
  }

  void merge() {
    model_ = with_tiled_heads(with_pairs(std::move(model_), false), false);
    const bool shares_head = model_.find(Role::Head) == nullptr;
    if (shares_head && !head_is_trained_apart()) {
      merge_tied();
    } else if (shares_head) {
      model_.weights.insert(model_.weights.begin() + 1, model_.weights.front())->role = Role::Head;
    }
    for (Weight& weight : model_.weights) {
      layer_ = weight.layer;
      if (is_expert(weight.role)) {
        weight.tensor = merge_experts(weight);
      } else {
        weight.tensor = merge_module(weight.tensor, weight.role, name_of(weight.role, weight.layer));
      }
    }
    model_.settings.vocabulary = model_.find(Role::Embedding)->rows();
    if (model_.head().rows() != model_.settings.vocabulary)
      refuse("the embedding and the head do not have the same number of tokens");
    for (const auto& [name, stored] : stored_) {
      if (!stored.used) refuse(fmt::format("tensor {} has no place in this {} model", name, model_.family->model_type));
    }
  }

 private:
  static constexpr std::string_view kNestedPrefix = "model.language_model.";

  struct Stored {
    Tensor tensor;
    bool used = false;
  };

  [[noreturn]] void refuse(const std::string& cause) const { throw Error(where_, cause, kRightBase); }

  std::string name_of(Role role, int layer = kNoLayer, int64_t expert = 0) const {
    std::string name = model_.family->checkpoint_name(role, layer, expert);
    if (is_nested_ && name.starts_with("model.")) name.replace(0, name.find('.') + 1, kNestedPrefix);
    // PEFT goes by the modules' names, which may differ from those that are saved.
    const TensorName& names = model_.family->names_of(role);
    if (names.alias.empty()) return name;
    const std::string other = name.substr(0, name.size() - names.checkpoint.size()) + std::string(names.alias);
    return stored_.contains(other) || stored_.contains(module_of(other) + ".lora_A.weight") ? other : name;
  }

  const Tensor* take(const std::string& name) {
    const auto found = stored_.find(name);
    if (found == stored_.end()) return nullptr;
    found->second.used = true;
    return &found->second.tensor;
  }

  const Tensor& require(const std::string& name, const Shape& shape) {
    const Tensor* tensor = take(name);
    if (tensor == nullptr) refuse("tensor " + name + " is missing");
    if (tensor->shape != shape) {
      refuse(fmt::format("tensor {} has the shape {}, where the model and {} call for {}", name,
                         to_string(tensor->shape), kConfigName, to_string(shape)));
    }
    return *tensor;
  }

  int64_t rank_of(const std::string& target) const {
    if (config_.rank(target) < 1) refuse("the rank of " + target + " is not positive");
    return config_.rank(target);
  }

  /// PEFT would drop the module's tensors in silence.
  void require_targeted(const std::string& module) const {
    std::optional<std::string> option = config_.option_that_skips(module, layer_);
    // The targets may be named as in the language model alone.
    if (option == "target_modules" && module.starts_with(kNestedPrefix))
      option = config_.option_that_skips("model." + module.substr(kNestedPrefix.size()), layer_);
    if (option)
      throw Error(where_, fmt::format("{} leaves out {}, but the adapter has tensors for it", *option, module),
                  kOwnConfig);
  }

  bool head_is_trained_apart() const {
    return !config_.keeps_head_tied() &&
           (config_.saves(module_of(name_of(Role::Embedding))) || config_.saves(module_of(name_of(Role::Head))));
  }

  /// PEFT's merge would add such an update to both of the tied matrices, which is not the model that was trained.
  void merge_tied() {
    const std::string embedding = module_of(name_of(Role::Embedding)), head = module_of(name_of(Role::Head));
    for (const std::string& name : {embedding + ".lora_embedding_A", head + ".lora_A.weight"}) {
      if (!stored_.contains(name)) continue;
      throw Error(where_, "target_modules changes " + name.substr(0, name.find(".lora")) + ", which the base ties",
                  "Untie the base first, with a recipe that sets own_head = true");
    }
    // What is saved under the head's name is then a second copy of the embedding.
    for (const char* copy : {".weight", ".token_adapter.base_layer.weight", ".token_adapter.trainable_tokens_delta"}) {
      if (stored_.contains(embedding + copy)) take(head + copy);
    }
  }

  /// The whole tensor, if the adapter saved one. An embedding or head may have gained tokens.
  Tensor saved_or(const Tensor& base, Role role, const std::string& name) {
    const std::string module = module_of(name), leaf = name.substr(module.size());
    for (const char* wrapper : {"", ".base_layer", ".token_adapter.base_layer"}) {
      const std::string saved_name = fmt::format("{}{}{}", module, wrapper, leaf);
      const Tensor* saved = take(saved_name);
      if (saved == nullptr) continue;
      // PEFT may save a trained module a second time, and its original too. It loads neither.
      for (const char* spare : {".modules_to_save", ".original_module"})
        take(fmt::format("{}{}{}", module, spare, leaf));
      Shape shape = base.shape;
      if (role == Role::Embedding || role == Role::Head) shape[0] = std::max<int64_t>(saved->rows(), 1);
      const Tensor whole = slice_rows(require(saved_name, checkpoint_shape(role, shape)), 0, shape);
      const std::optional<ValueMap> map = model_.family->names_of(role).map;
      return map ? map_values(whole, *map) : whole;
    }
    return base;
  }

  Tensor merge_module(const Tensor& base, Role role, const std::string& name) {
    Tensor tensor = saved_or(base, role, name);
    if (role == Role::SharedRouter) {  // A linear layer of one row, as "all-linear" finds it.
      const Tensor row = slice_rows(tensor, 0, checkpoint_shape(role, tensor.shape));
      return slice_rows(merge_matrix(row, role, name), 0, tensor.shape);
    }
    return is_quantizable(role) || role == Role::Router ? merge_matrix(tensor, role, name) : tensor;
  }

  Tensor merge_matrix(Tensor tensor, Role role, const std::string& name) {
    const std::string module = module_of(name);
    const int64_t rows = tensor.rows(), columns = tensor.row_length();
    if (stored_.contains(module + ".lora_A.weight")) {
      // A router is no linear layer to PEFT, which names its parameter instead.
      const bool is_parameter = role == Role::Router || config_.targets_parameter(name);
      const std::string& target = is_parameter ? name : module;
      // PEFT rewrites the targets of an adapter whose experts it has to fuse.
      if (!is_parameter && !is_expert(role)) require_targeted(module);
      const int64_t rank = rank_of(target);
      tensor = updated(tensor, {require(module + ".lora_B.weight", {rows, rank}),
                                require(module + ".lora_A.weight", {rank, columns}), config_.scale(target)});
      const std::string lengths = module + ".lora_magnitude_vector";
      if (stored_.contains(lengths) != config_.uses_dora()) {
        throw Error(where_,
                    fmt::format("use_dora is {}, but tensor {} is {}", config_.uses_dora(), lengths,
                                config_.uses_dora() ? "missing" : "stored"),
                    kOwnConfig);
      }
      if (config_.uses_dora()) tensor = with_row_lengths(tensor, require(lengths, {rows}));
    } else if (stored_.contains(module + ".lora_embedding_A")) {
      require_targeted(module);
      const int64_t rank = rank_of(module);
      tensor =
          updated(tensor, {transposed(require(module + ".lora_embedding_A", {rank, rows})),
                           transposed(require(module + ".lora_embedding_B", {columns, rank})), config_.scale(module)});
    }
    if (const std::vector<int64_t> tokens = config_.trained_tokens(module); !tokens.empty()) {
      if (std::ranges::min(tokens) < 0 || std::ranges::max(tokens) >= rows)
        refuse(fmt::format("trainable_token_indices reaches past the {} rows of {}", rows, name));
      tensor = with_rows_replaced(
          tensor, tokens, require(module + ".token_adapter.trainable_tokens_delta", {std::ssize(tokens), columns}));
    }
    return tensor;
  }

  /// The update of every expert at once, as transformers 5 holds them: gate and up together, or down.
  std::optional<Update> fused_update(const std::string& experts, bool down) {
    const Settings& settings = model_.settings;
    const int64_t rows = down ? settings.hidden : 2 * settings.expert_width;
    const int64_t columns = down ? settings.expert_width : settings.hidden;
    const std::string target = experts + (down ? ".down_proj" : ".gate_up_proj");
    // PEFT wraps the module once for each parameter, so only the shapes tell which is which.
    for (const std::string& stem : {experts, experts + ".base_layer"}) {
      const auto left = stored_.find(stem + ".lora_B.weight"), right = stored_.find(stem + ".lora_A.weight");
      if (left == stored_.end() || right == stored_.end() || left->second.tensor.rows() != rows ||
          right->second.tensor.row_length() != columns) {
        continue;
      }
      const int64_t ranks = rank_of(target) * settings.experts;
      return Update{require(left->first, {rows, ranks}), require(right->first, {ranks, columns}),
                    config_.scale(target)};
    }
    return std::nullopt;
  }

  Tensor merge_experts(const Weight& weight) {
    const int64_t count = weight.tensor.shape[0], rows = weight.tensor.shape[1], columns = weight.tensor.shape[2];
    const std::string first = name_of(weight.role, weight.layer);
    const std::optional<Update> fused =
        fused_update(first.substr(0, first.rfind(".0.")), weight.role == Role::ExpertDown);
    std::vector<Tensor> parts;
    bool changed = false;
    for (int64_t expert = 0; expert < count; ++expert) {
      Tensor part = merge_module(slice_rows(weight.tensor, expert * rows, {rows, columns}), weight.role,
                                 name_of(weight.role, weight.layer, expert));
      if (fused) {
        const int64_t rank = fused->right.rows() / count;
        part = updated(part, {slice_rows(fused->left, weight.role == Role::ExpertUp ? rows : 0, {rows, rank * count}),
                              slice_rows(fused->right, expert * rank, {rank, columns}), fused->scale, expert, count});
      }
      changed = changed || part.source != weight.tensor.source;
      parts.push_back(std::move(part));
    }
    return changed ? stack(std::move(parts)) : weight.tensor;
  }

  std::string where_;
  LoraConfig config_;
  Model& model_;
  bool is_nested_ = false;  ///< Trained on a wrapper of the language model.
  int layer_ = kNoLayer;    ///< Of the weight that is being merged.
  std::map<std::string, Stored> stored_;
};

void erase_templates(GgufMetadata& metadata) {
  std::vector<std::string> keys;
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    if (entry.first.starts_with("tokenizer.chat_template")) keys.push_back(entry.first);
  }
  for (const std::string& key : keys) metadata.erase(key);
}

/// Lays the tokenizer files that were saved with the adapter over the base's.
void adopt_tokenizer(const FileSet& files, Checkpoint& source, const Model& model) {
  std::map<std::string, std::optional<std::string>> own;
  bool has_template = std::ranges::any_of(kTemplateFiles, [&](const char* name) { return files.contains(name); });
  if (files.contains("tokenizer_config.json")) {
    // These add to a tokenizer's config, or win over it, so the base's must not mix with the adapter's.
    own = {{"special_tokens_map.json", {}}, {"added_tokens.json", {}}};
    const SourcePtr config = files.open("tokenizer_config.json");
    has_template |= parse_json_object(read_all(*config), config->name()).contains("chat_template");
  }
  for (const char* name : kTemplateFiles) {
    if (has_template) own[name] = files.contains(name) ? std::optional(read_all(*files.open(name))) : std::nullopt;
  }
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "vocab.json", "merges.txt", "generation_config.json"}) {
    if (files.contains(name)) own[name] = read_all(*files.open(name));
  }
  const bool is_gguf = source.container == Container::Gguf;
  if (own.empty() && !is_gguf) return;
  AssetReader base = source.asset;
  if (is_gguf) {
    base = [made = vocabulary_files(load_vocabulary(source))](const std::string& name) {
      return made.contains(name) ? std::optional(made.at(name)) : std::nullopt;
    };
  }
  const AssetReader merged = [own, base](const std::string& name) {
    return own.contains(name) ? own.at(name) : base(name);
  };
  const int64_t rows = model.settings.vocabulary;
  const Vocabulary vocabulary = vocabulary_from_files(merged, files.name());
  if (std::ssize(vocabulary.tokens) > rows) {
    throw Error(
        files.name(),
        fmt::format("the tokenizer has {} tokens, but the embedding has {} rows", vocabulary.tokens.size(), rows),
        "Save the adapter with save_embedding_layers=True");
  }
  if (!is_gguf) {
    source.asset = merged;
    return;
  }
  const std::string_view architecture = model.family->gguf_architecture;
  if (has_template) erase_templates(source.metadata);
  write_vocabulary(vocabulary, rows, architecture, source.metadata);
  source.metadata.set(fmt::format("{}.vocab_size", architecture), static_cast<uint32_t>(rows));
}

}  // namespace

void merge_lora(const Location& adapter, Checkpoint& source, Model& model) {
  require_text_model(model, "it takes no adapter", "Merge the adapter with PEFT first");
  if (!model.calibration.empty()) {
    throw Error(model.where, "it is calibrated, so its channels have other scales than the adapter was trained on",
                "Merge the adapter into the original weights, with --lora and --calibrate together");
  }
  const FileSet& files = *adapter.files;
  for (const char* name : {kConfigName, kWeightsName}) {
    if (files.contains(name)) continue;
    throw Error(files.name(), fmt::format("there is no {}", name),
                "Give the folder that PEFT's save_pretrained wrote, with safe_serialization=True");
  }
  const SourcePtr config = files.open(kConfigName), weights = files.open(kWeightsName);
  Merger(weights, LoraConfig(parse_json_object(read_all(*config), config->name()), config->name()), model).merge();
  adopt_tokenizer(files, source, model);
  source.adapter = adapter.name;
  source.weight_files.insert(source.weight_files.end(), {weights, config});
}

}  // namespace lfm
