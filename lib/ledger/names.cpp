#include "lib/ledger/names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <span>
#include <unordered_map>
#include <vector>

#include "formats/ascii.h"
#include "formats/limits.h"

namespace lfm {
namespace {

using Words = std::initializer_list<std::string_view>;
using Segments = std::span<const std::string_view>;

struct PartNames {
  std::string_view key, label;
};
constexpr std::array<PartNames, kPartCount> kPartNames = {{
    {"embedding", "embedding"},
    {"head", "head"},
    {"attention", "attention"},
    {"convolution", "conv mixers"},
    {"recurrent", "recurrent mixers"},
    {"dense_ffn", "dense FFN"},
    {"routed_experts", "routed experts"},
    {"shared_experts", "shared experts"},
    {"routers_norms_biases", "routers, norms, biases"},
    {"other_projections", "other projections"},
    {"vision", "vision tower"},
    {"audio", "audio tower"},
    {"multi_token_prediction", "multi-token prediction"},
    {"unclassified", "unclassified"},
    {"not_parameters", "buffers and copies"},
}};

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> words;
  for (size_t at = 0; at <= text.size(); at += words.back().size() + 1) {
    words.push_back(text.substr(at, text.find(separator, at) - at));
  }
  return words;
}

bool is_one_of(std::string_view word, Words words) { return std::ranges::contains(words, word); }

bool mentions(Segments segments, Words fragments) {
  return std::ranges::any_of(segments, [&](std::string_view segment) {
    return std::ranges::any_of(fragments,
                               [&](std::string_view fragment) { return segment.find(fragment) != segment.npos; });
  });
}

/// A module's own name, and the part that it implies where the modules around it do not say.
struct Leaf {
  Job job;
  Part part;
};

std::optional<Leaf> known_leaf(std::string_view name) {
  static const auto table = [] {
    std::unordered_map<std::string_view, Leaf> leaves;
    const auto add = [&](Part part, Job job, std::string_view names) {
      for (const std::string_view word : split(names, ' ')) leaves.emplace(word, Leaf{job, part});
    };
    add(Part::Attention, Job::Query, "c_q q_proj wq query attn_q q_a_proj q_b_proj attn_q_a attn_q_b wq_a wq_b");
    add(Part::Attention, Job::Key, "c_k k_proj wk key attn_k");
    add(Part::Attention, Job::Value, "c_v v_proj wv value attn_v");
    add(Part::Attention, Job::Qkv, "qkv_proj query_key_value c_attn wqkv w_pack attn_qkv");
    add(Part::Attention, Job::Latent, "kv_a_proj_with_mqa attn_kv_a_mqa wkv_a");
    add(Part::Attention, Job::Stateless, "kv_b_proj attn_kv_b attn_k_b attn_v_b wkv_b attn_gate g_proj");
    add(Part::Attention, Job::Output, "o_proj wo dense attn_output");
    add(Part::Recurrent, Job::Input, "in_proj ssm_in in_proj_qkv in_proj_qkvz in_proj_z");
    add(Part::Recurrent, Job::Output, "out_proj ssm_out");
    add(Part::Recurrent, Job::Taps,
        "conv conv1d q_conv1d k_conv1d v_conv1d ssm_conv1d ssm_conv1d_q ssm_conv1d_k ssm_conv1d_v");
    add(Part::Recurrent, Job::Decay, "a_log ssm_a");
    add(Part::Recurrent, Job::Beta, "in_proj_b in_proj_ba b_proj ssm_beta ssm_ba");
    add(Part::Recurrent, Job::Other, "x_proj dt_proj");
    add(Part::DenseFfn, Job::Gate, "gate_proj w1 ffn_gate ffn_gate_exps ffn_gate_shexp");
    add(Part::DenseFfn, Job::Up, "up_proj w3 fc1 c_fc fc_in dense_h_to_4h ffn_up ffn_up_exps ffn_up_shexp");
    add(Part::DenseFfn, Job::GateUp, "gate_up_proj input_linear ffn_gate_up_exps");
    add(Part::DenseFfn, Job::Down,
        "down_proj w2 fc2 c_proj fc_out dense_4h_to_h output_linear ffn_down ffn_down_exps ffn_down_shexp");
    add(Part::Small, Job::Router, "gate wg ffn_gate_inp");
    add(Part::Small, Job::Other, "shared_expert_gate ffn_gate_inp_shexp");
    add(Part::Projections, Job::Other,
        "per_layer_input_gate per_layer_projection inp_gate fc1_latent_proj fc2_latent_proj ffn_latent_up "
        "ffn_latent_down");
    return leaves;
  }();
  const auto found = table.find(name);
  return found == table.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Part> tower(Segments outer) {
  if (is_one_of(outer.front(), {"v", "mm", "vit", "mlp1", "resampler"}) ||
      mentions(outer, {"vision", "visual", "image_", "multi_modal_projector", "mm_projector", "connector"})) {
    return Part::Vision;
  }
  // LFM3-Audio's own names for its encoder and projector.
  const bool hears = outer.size() > 1 && ((outer[0] == "encoder" && is_one_of(outer[1], {"lfm", "downsample"})) ||
                                          (outer[0] == "mlp" && outer[1] == "model"));
  if (hears || outer.front() == "a" || mentions(outer, {"audio", "conformer", "depthformer", "depth_", "codebook"}))
    return Part::Audio;
  return std::nullopt;
}

Placement outside_layers(Segments path, bool vector) {
  const std::string_view leaf = path.back() == "bias" && path.size() > 1 ? path[path.size() - 2] : path.back();
  if (is_one_of(leaf, {"lm_head", "output", "embed_out", "head"})) return {Part::Head};
  if (vector) return {Part::Small};
  if (is_one_of(leaf, {"embed_tokens", "token_embd", "wte", "word_embeddings", "embed_in", "embeddings", "embedding",
                       "tok_embeddings", "embed"})) {
    return {Part::Embedding, Job::Tokens};
  }
  if (is_one_of(leaf, {"wpe", "position_embd", "embed_positions", "position_embeddings", "token_type_embeddings",
                       "token_types", "embed_tokens_per_layer", "per_layer_token_embd"})) {
    return {Part::Embedding};
  }
  if (mentions(path, {"per_layer_model_proj", "altup", "project_in", "project_out"})) return {Part::Projections};
  // What follows an embedding model, and what joins a draft to its target.
  if (mentions(path.first(1), {"_dense", "dense_", "markov_", "confidence_head", "conf_proj"}) || path.front() == "fc")
    return {Part::Projections};
  return {};
}

Placement inside_layer(Segments path, bool vector, size_t rank) {
  const std::string_view name = path.back();
  const Segments around = path.first(path.size() - 1);
  const std::optional<Leaf> leaf = known_leaf(name);
  const Job job = leaf ? leaf->job : Job::Other;

  const bool shared = mentions(path, {"shared_expert", "shared_mlp", "_shexp"});
  if (!shared && (mentions(around, {"experts", "switch_mlp"}) || mentions(path, {"_exps"})))
    return {Part::RoutedExperts, job};
  if (mentions(path, {"altup", "laurel"})) return {vector ? Part::Small : Part::Projections};
  if (job == Job::Decay) return {vector ? Part::Small : Part::Recurrent, job};
  if (vector || mentions(path.last(1), {"norm"})) return {Part::Small};
  if (leaf && (leaf->part == Part::Small || leaf->part == Part::Projections) && !mentions(around, {"att"}))
    return {leaf->part, job};
  if (mentions(path, {"router"})) return {Part::Small, Job::Router};
  if (shared) return {Part::SharedExperts, job};
  if (mentions(path, {"cross", "lora_", "adapter"})) return {};

  if (around.size() == 1 && is_one_of(around.front(), {"conv", "shortconv", "short_conv"}))
    return {Part::Convolution, job};
  if (mentions(around, {"linear_attn", "mamba"}) || name.starts_with("ssm_")) return {Part::Recurrent, job};
  if (mentions(around, {"attn", "attention", "indexer"}) || name.starts_with("attn_")) {
    if (mentions(around, {"indexer", "compressor"})) return {Part::Attention};
    return {Part::Attention, name == "c_proj" ? Job::Output : name == "gate_proj" ? Job::Stateless : job};
  }
  if (mentions(around, {"mlp", "feed_forward", "ffn", "moe"})) {
    if (rank == 3 && leaf && leaf->part == Part::DenseFfn) return {Part::RoutedExperts, job};
    const bool numbered = std::ranges::any_of(
        path, [](std::string_view word) { return word.find_first_not_of("0123456789") == word.npos; });
    if (numbered || rank > 2) return {};  // It may be a bank of which each token uses a few.
    return {Part::DenseFfn, leaf && leaf->part == Part::DenseFfn ? job : Job::Other};
  }
  return leaf ? Placement{leaf->part, job} : Placement{};
}

}  // namespace

std::string_view key_of(Part part) { return kPartNames.at(static_cast<size_t>(part)).key; }
std::string_view label_of(Part part) { return kPartNames.at(static_cast<size_t>(part)).label; }

Placement place(std::string_view module, bool vector, size_t rank) {
  const std::string lower = lowercase(module);
  const std::vector<std::string_view> segments = split(lower, '.');
  const Segments path = segments;

  size_t number_at = 1;
  int layer = 0;
  for (; number_at + 1 < path.size(); ++number_at) {
    const std::string_view word = path[number_at];
    const auto parsed = std::from_chars(word.data(), word.data() + word.size(), layer);
    if (parsed.ec == std::errc() && parsed.ptr == word.data() + word.size() && layer >= 0 && layer < limits::kLayers &&
        is_one_of(path[number_at - 1], {"layers", "layer", "h", "blk", "blocks", "block"})) {
      break;
    }
  }
  const bool layered = number_at + 1 < path.size();

  const bool mask = rank == 4 && path.back() == "bias";
  if (mask || mentions(path.last(1), {"inv_freq", "rope_freqs", "rope_factors", "masked_bias", "position_ids",
                                      "num_batches_tracked"})) {
    return {Part::NotParameters};
  }
  if (const std::optional<Part> part = tower(layered ? path.first(number_at) : path)) return {*part};
  if (mentions(path, {"mtp", "nextn"})) return {Part::Prediction};
  if (!layered) return outside_layers(path, vector);

  Placement placement = inside_layer(path.subspan(number_at + 1), vector, rank);
  placement.layer = layer;
  placement.stack = module.substr(0, path[number_at].data() - lower.data() - 1);
  return placement;
}

}  // namespace lfm
