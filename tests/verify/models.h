// The trained test model in the forms that the tests damage.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "formats/gguf.h"
#include "formats/local_file.h"
#include "lib/convert/convert.h"
#include "tests/support/testing.h"

namespace lfm::testing {

namespace fs = std::filesystem;

inline const fs::path kTiny = data_path("tiny-lfm2");

inline fs::path convert_to(const fs::path& source, const fs::path& output, const std::string& type) {
  const Checkpoint checkpoint = open_checkpoint(source.string());
  convert(checkpoint, describe_model(checkpoint), {.output = output, .recipes = {preset(type)}, .threads = 1});
  return output;
}

inline std::string bytes_of(const Tensor& tensor) {
  std::string bytes(tensor.bytes, '\0');
  tensor.read_rows(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

inline void edit_json(const fs::path& path, const std::function<void(Json&)>& change) {
  Json content = Json::parse(read_file(path));
  change(content);
  write_file(path, content.dump());
}

/// A GGUF file, held in memory to be changed.
struct Gguf {
  explicit Gguf(const fs::path& path) {
    GgufFile file = read_gguf(open_local_file(path));
    metadata = std::move(file.metadata);
    tensors = std::move(file.tensors);
    for (const Tensor& tensor : tensors) bytes[tensor.name] = bytes_of(tensor);
  }

  const Tensor& tensor(const std::string& name) const { return *std::ranges::find(tensors, name, &Tensor::name); }

  void change(const std::string& name, const std::function<void(std::vector<float>&)>& action) {
    const Tensor& old = tensor(name);
    std::vector<float> values = old.read_floats();
    action(values);
    encode({old.type}, values, std::as_writable_bytes(std::span(bytes.at(name))));
  }

  template <class T>
  std::vector<T>& array(const std::string& key) {
    return const_cast<std::vector<T>&>(std::get<std::vector<T>>(std::get<GgufArray>(*metadata.find(key))));
  }

  void remove(const std::string& name) {
    std::erase_if(tensors, [&](const Tensor& tensor) { return tensor.name == name; });
  }

  fs::path save(const fs::path& path) const {
    const GgufLayout layout = lay_out_gguf(metadata, tensors);
    std::string content = layout.header;
    for (size_t i = 0; i < tensors.size(); ++i) {
      content.resize(layout.offsets[i]);
      content += bytes.at(tensors[i].name);
    }
    content.resize(layout.file_bytes);
    write_file(path, content);
    return path;
  }

  GgufMetadata metadata;
  std::vector<Tensor> tensors;
  std::map<std::string, std::string> bytes;
};

/// The trained model with a head of its own, and with four noisy copies of each later feed-forward as its experts.
inline fs::path make_mixture(const fs::path& folder) {
  fs::copy(kTiny, folder);
  std::mt19937 random(1);
  const auto noisy = [&](std::vector<float> values, float size) {
    for (float& value : values) value += size * (static_cast<float>(random() % 2001) / 1000 - 1);
    return values;
  };
  std::vector<Tensor> tensors;
  std::string data;
  const auto add = [&](const std::string& name, const Shape& shape, const std::vector<float>& values) {
    tensors.push_back({name, Type::F32, shape, nullptr, 0, values.size() * sizeof(float)});
    data.append(reinterpret_cast<const char*>(values.data()), tensors.back().bytes);
  };
  for (const Tensor& tensor : open_checkpoint(kTiny.string()).tensors) {
    const std::vector<float> values = tensor.read_floats();
    const size_t at = tensor.name.find("feed_forward.w");
    if (tensor.name == "model.embed_tokens.weight") add("lm_head.weight", tensor.shape, noisy(values, 0.02F));
    if (at == std::string::npos || tensor.name < "model.layers.2") {
      add(tensor.name, tensor.shape, values);
      continue;
    }
    const std::string stem = tensor.name.substr(0, at) + "feed_forward.", matrix = tensor.name.substr(stem.size());
    for (int expert = 0; expert < 4; ++expert)
      add(fmt::format("{}experts.{}.{}", stem, expert, matrix), tensor.shape, noisy(values, 0.04F));
    if (matrix != "w1.weight") continue;
    add(stem + "gate.weight", {4, 256}, noisy(std::vector<float>(1024), 0.2F));
    add(stem + "expert_bias", {4}, noisy(std::vector<float>(4), 0.2F));
  }
  write_file(folder / "model.safetensors", safetensors_header(tensors, {}) + data);
  write_file(folder / "config.json", R"({"model_type": "lfm2_moe", "vocab_size": 1024, "hidden_size": 256,
      "intermediate_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 4, "num_dense_layers": 2,
      "layer_types": ["conv", "full_attention", "conv", "full_attention"], "num_attention_heads": 4,
      "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 1.25,
      "max_position_embeddings": 2048, "tie_word_embeddings": false, "bos_token_id": 1, "eos_token_id": 2})");
  return folder;
}

}  // namespace lfm::testing
