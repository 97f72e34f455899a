#include "lib/ledger/inventory.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <unordered_map>

namespace lfm {
namespace {

/// Tensors that differ in their expert's number alone.
struct Pile {
  const Tensor* first = nullptr;
  int64_t copies = 0, elements = 0, bytes = 0;
};

/// A module's piles, by what follows the module's name: "weight", "scales" and so on.
using Module = std::map<std::string, Pile, std::less<>>;

/// `name` with "*" for the number that follows "experts.".
void blank_expert(std::string_view name, std::string& out) {
  out = name;
  for (const std::string_view marker : {"experts.", "expert_", "_exps."}) {
    const size_t at = name.find(marker);
    if (at == name.npos) continue;
    const size_t begin = at + marker.size(), end = name.find_first_not_of("0123456789", begin);
    if (end == begin || end == name.npos || name[end] != '.') continue;
    out.replace(begin, end - begin, "*");
    return;
  }
}

/// Splits a name into a module's and the rest. A bias stays in the name, and so becomes a module of its own.
std::pair<std::string_view, std::string_view> split_suffix(std::string_view name) {
  if (const size_t at = name.find(".weight."); at != name.npos) return {name.substr(0, at), name.substr(at + 8)};
  const size_t dot = name.rfind('.');
  const std::string_view last = name.substr(dot + 1);
  for (const std::string_view suffix :
       {"weight", "qweight", "qzeros", "scales", "scale", "biases", "g_idx", "SCB", "blocks", "input_scale",
        "input_global_scale", "input_zero_point", "activation_scale", "pre_quant_scale", "k_scale", "v_scale"}) {
    if (dot != name.npos && last == suffix) return {name.substr(0, dot), last};
  }
  if (dot != name.npos && last.starts_with("weight_")) return {name.substr(0, dot), last};
  for (const std::string_view suffix : {"proj_blocks", "proj_scales", "proj_scale_inv", "proj_scale",
                                        "proj_weight_scale", "proj_weight_scale_2", "proj_input_scale"}) {
    const size_t length = suffix.size() - 5;  // Stacked experts are no modules, so an underscore takes the dot's place.
    if (name.ends_with(suffix)) return {name.substr(0, name.size() - length - 1), name.substr(name.size() - length)};
  }
  return {name, "weight"};
}

struct Packing {
  std::optional<int64_t> bits;  ///< Of one parameter.
  std::string format;
};

/// How parameters lie in the integers of `values`. Nothing if each element is one.
std::optional<Packing> packing_of(std::string_view suffix, const Pile& values, const Module& module,
                                  const Hints& hints) {
  const Type type = values.first->type;
  const bool byte = type == Type::U8 || type == Type::I8;
  const bool word = type == Type::I32 || type == Type::U32 || type == Type::I16 || type == Type::U16;
  if (module.contains("absmax")) return Packing{4, "bitsandbytes"};  // Its container may even be a float type.
  if (!byte && !word) return std::nullopt;

  const std::string& name = values.first->name;
  const std::optional<int64_t> declared = hints.packed_bits(name.substr(0, name.rfind('.')));
  if (suffix == "qweight") {
    // There is a zero point for each scale, packed like the weights. That tells the width even where it varies.
    const auto zeros = module.find("qzeros"), scales = module.find("scales");
    for (const int64_t bits : {2, 3, 4, 8}) {
      if (zeros == module.end() || scales == module.end()) break;
      if (zeros->second.bytes == scales->second.elements / 8 * bits) return Packing{bits, "GPTQ/AWQ"};
    }
    return Packing{declared, "GPTQ/AWQ"};
  }
  if (suffix == "blocks" && byte) return Packing{4, "MXFP4"};
  if (module.contains("weight_scale_2") || module.contains("weight_global_scale")) return Packing{4, "NVFP4"};
  if (suffix == "weight_packed") return byte ? Packing{4, "MXFP4"} : Packing{declared, "packed"};
  if (type == Type::U32 && module.contains("scales")) return Packing{declared, "MLX"};
  if (byte && hints.text({"quantization_config.quant_method"}) == "bitnet") return Packing{2, "BitNet"};
  if (byte && hints.text({"expert_dtype"}) == "fp4" && name.find(".experts.") != name.npos) return Packing{4, "FP4"};
  if (type == Type::I8) return std::nullopt;
  return Packing{std::nullopt, "packed"};
}

Item make_item(const std::string& name, const Pile& values, const std::optional<Packing>& packing) {
  const Shape& shape = values.first->shape;
  // bitsandbytes flattens its matrices, and MXFP4 adds a dimension for the blocks.
  const bool vector = !packing && std::ranges::count_if(shape, [](int64_t size) { return size > 1; }) <= 1;
  Item item{place(name, vector, shape.size()),
            name,
            *values.first,
            values.copies,
            values.elements,
            values.elements,
            values.bytes};
  item.format = name_of(values.first->type);
  if (packing && packing->bits) {
    item.parameters = static_cast<int64_t>(static_cast<uint64_t>(values.bytes) * 8 / *packing->bits);
    item.format =
        packing->format.ends_with("FP4") ? packing->format : fmt::format("{} {}-bit", packing->format, *packing->bits);
  } else if (packing && item.part != Part::NotParameters) {
    item.parameters.reset();
  }
  return item;
}

void add_items(const std::string& name, const Module& module, const Hints& hints, std::vector<Item>& items) {
  auto values = module.end();
  for (const char* suffix : {"qweight", "weight_packed", "blocks", "weight"}) {
    if (values == module.end()) values = module.find(suffix);
  }
  const size_t owner = items.size();
  bool quantized = false;
  if (values != module.end()) {
    const std::optional<Packing> packing = packing_of(values->first, values->second, module, hints);
    items.push_back(make_item(name, values->second, packing));
    quantized = packing || !is_plain_float(values->second.first->type);
  }
  for (auto other = module.begin(); other != module.end(); ++other) {
    if (other == values) continue;
    const Pile& pile = other->second;
    // Beside float values, a "scale" is a learned parameter; so is one in a GGUF, whose blocks hold their own.
    if (quantized && !is_quantized(values->second.first->type)) {
      items[owner].overhead_elements += pile.elements;
      items[owner].overhead_bytes += pile.bytes;
      items[owner].bytes += pile.bytes;
    } else {
      items.push_back(make_item(name + "." + other->first, pile, std::nullopt));
      if (other->first == "k_scale" || other->first == "v_scale") items.back().part = Part::NotParameters;
    }
  }
}

std::vector<Item> gather(std::span<const Tensor> tensors, const Hints& hints) {
  std::unordered_map<std::string, Pile> piles;
  std::string name;
  for (const Tensor& tensor : tensors) {
    blank_expert(tensor.name, name);
    Pile& pile = piles.try_emplace(name, Pile{&tensor}).first->second;
    ++pile.copies;
    pile.elements += tensor.elements();
    pile.bytes += static_cast<int64_t>(tensor.bytes);
  }
  std::map<std::string, Module> modules;
  for (const auto& [pile_name, pile] : piles) {
    const auto [module, suffix] = split_suffix(pile_name);
    Pile& sum = modules[std::string(module)].try_emplace(std::string(suffix), Pile{pile.first}).first->second;
    sum = {sum.first, sum.copies + pile.copies, sum.elements + pile.elements, sum.bytes + pile.bytes};
  }
  std::vector<Item> items;
  for (const auto& [module_name, module] : modules) add_items(module_name, module, hints, items);
  return items;
}

/// The largest stack of layers is the language model. Prediction layers are numbered on from its last.
void find_layers(Inventory& inventory, const Hints& hints) {
  std::map<std::string, int64_t> stacks;
  for (const Item& item : inventory.items) {
    if (item.layer) stacks[item.stack] += item.bytes;
  }
  const auto largest = std::ranges::max_element(stacks, {}, [](const auto& stack) { return stack.second; });
  std::optional<int64_t> declared =
      hints.count({"num_hidden_layers", "block_count", "n_layer", "n_layers", "num_layers"});
  if (declared) *declared -= hints.count({"nextn_predict_layers"}).value_or(0);  // GGUF counts them in.
  const bool predicts = hints.count({"num_nextn_predict_layers", "nextn_predict_layers", "mtp_num_hidden_layers"}) > 0;

  for (size_t i = 0; i < inventory.items.size(); ++i) {
    Item& item = inventory.items[i];
    if (!item.layer) continue;
    const bool own = item.stack == largest->first;
    if (!own || (predicts && declared && *item.layer >= *declared)) {
      item.part = own ? Part::Prediction : Part::Unclassified;
      item.job = Job::Other;
      item.layer.reset();
    } else {
      inventory.layers.resize(std::max<size_t>(inventory.layers.size(), *item.layer + 1));
      inventory.layers[*item.layer].push_back(i);
    }
  }
  const auto present = std::ranges::count_if(inventory.layers, [](const auto& layer) { return !layer.empty(); });
  const int64_t expected = declared.value_or(std::ssize(inventory.layers));
  if (present == 0) {
    inventory.incomplete = "no language model's layers were recognised";
  } else if (present != expected || present != std::ssize(inventory.layers)) {
    inventory.incomplete = fmt::format("the files hold {} layers where {} are expected", present, expected);
  }
}

/// Names alone mislead where a recurrent mixer borrows attention's, or both are called "mixer".
void settle_mixer(std::vector<Item>& items, std::span<const size_t> layer) {
  const auto count = [&](Job job) { return std::ranges::count(layer, job, [&](size_t i) { return items[i].job; }); };
  if (count(Job::Output) != 1) return;  // Two mixers side by side.
  const bool recurrent = count(Job::Decay) > 0;
  if (!recurrent && count(Job::Taps) > 0 && count(Job::Key) + count(Job::Qkv) + count(Job::Latent) == 0) {
    for (const size_t i : layer) {  // A convolution under attention's name, as in SLC2.
      if (items[i].part == Part::Attention) items[i].part = Part::Convolution;
    }
  }
  if (!recurrent && count(Job::Input) + count(Job::Taps) > 0) return;
  for (const size_t i : layer) {
    Part& part = items[i].part;
    if (recurrent && part == Part::Attention) part = Part::Recurrent;
    if (!recurrent && part == Part::Recurrent && items[i].job == Job::Output && items[i].module.contains("mixer")) {
      part = Part::Attention;
    }
  }
}

void settle_head(Inventory& inventory, const Hints& hints) {
  auto& items = inventory.items;
  const auto embedding = std::ranges::find(items, Job::Tokens, &Item::job);
  const auto head = std::ranges::find_if(
      items, [](const Item& item) { return item.part == Part::Head && item.tensor.shape.size() > 1; });
  std::optional<bool> tied = hints.flag({"tie_embedding", "tie_word_embeddings"});
  if (!tied && hints.text({"model_type"}) &&
      (hints.family().starts_with("lfm") || hints.family().starts_with("gemma"))) {
    tied = true;  // transformers' default for them.
  }
  if (embedding == items.end()) {
    const bool is_draft =
        std::ranges::any_of(items, [](const Item& item) { return item.tensor.name.contains("markov_w1"); });
    if (inventory.incomplete.empty())
      inventory.incomplete = is_draft ? "this is a draft, which works with its target's embedding and head"
                                      : "no token embedding was recognised";
  } else if (head == items.end()) {
    if (hints.gives_embeddings()) return;
    inventory.tied_head = tied.value_or(true);
    if (!inventory.tied_head && inventory.incomplete.empty())
      inventory.incomplete = "the head is neither tied nor stored";
  } else if (tied.value_or(false) && head->parameters == embedding->parameters) {
    inventory.tied_head = true;
    head->part = Part::NotParameters;
  }
}

}  // namespace

Inventory take_inventory(std::span<const Tensor> tensors, const Hints& hints) {
  Inventory inventory{.items = gather(tensors, hints), .tensor_count = std::ssize(tensors)};
  find_layers(inventory, hints);
  for (const auto& layer : inventory.layers) settle_mixer(inventory.items, layer);
  settle_head(inventory, hints);
  if (hints.flag({"is_encoder_decoder"}).value_or(false)) inventory.incomplete = "this is an encoder-decoder model";
  return inventory;
}

}  // namespace lfm
