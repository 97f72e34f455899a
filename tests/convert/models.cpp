#include "tests/convert/models.h"

#include <fmt/core.h>

#include <cmath>
#include <sstream>

#include "lib/model/lora.h"

namespace lfm::testing {

const Json& cases(std::string_view name) {
  static std::map<std::string, Json> loaded;
  const std::string file = "convert/" + std::string(name) + ".json";
  if (!loaded.contains(file)) loaded[file] = Json::parse(read_file(data_path(file)));
  return loaded[file];
}

std::vector<float> noise(const std::string& name, size_t count) {
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  uint32_t seed = 0;
  for (const unsigned char byte : name) seed = seed * 31 + byte;
  std::vector<float> levels(count);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t bits = (i + (uint64_t{seed} << 20)) * kGolden;
    levels[i] = static_cast<float>((bits ^ bits >> 32) * kGolden >> 56) - 128;
  }
  return levels;
}

Arrays make_arrays(const Json& shapes, const Json& copies) {
  Arrays arrays;
  for (const auto& entry : shapes.items()) {
    Array& array = arrays[entry.key()] = {entry.value().get<Shape>()};
    array.values = noise(copies.value(entry.key(), entry.key()), Tensor{.shape = array.shape}.elements());
    const bool is_norm = entry.key().contains("norm");
    for (float& value : array.values) value = is_norm ? 1 + std::floor(value / 4) / 128 : value / 512;
  }
  return arrays;
}

std::string to_safetensors(const Arrays& arrays) {
  std::vector<Tensor> tensors;
  std::string data;
  for (const auto& [name, array] : arrays) {
    std::string bytes = array.raw;
    if (bytes.empty()) {
      bytes.resize(bytes_for(array.type, array.values.size()));
      encode({array.type}, array.values, std::as_writable_bytes(std::span(bytes)));
    }
    tensors.push_back({name, array.type, array.shape, nullptr, 0, bytes.size()});
    data += bytes;
  }
  return safetensors_header(tensors, {}) + data;
}

Arrays read_arrays(const std::filesystem::path& source) {
  Arrays arrays;
  for (const Tensor& tensor : open_checkpoint(source).tensors)
    arrays[tensor.name] = {tensor.shape, tensor.read_floats(), tensor.type};
  return arrays;
}

void expect_like_llama_cpp(const std::filesystem::path& path, const Json& recorded) {
  const Checkpoint file = open_checkpoint(path);
  EXPECT_EQ(file.tensors.size(), recorded["gguf"].size());
  for (const Tensor& tensor : file.tensors) {
    uint64_t sum = 0, place = 0;
    for (const std::byte byte : tensor.mapped()) sum += static_cast<uint64_t>(byte) * ++place;
    EXPECT_EQ(fmt::format("{} {} {}", name_of(tensor.type), to_string(tensor.shape), sum),
              recorded["gguf"].value(tensor.name, "absent"))
        << tensor.name;
  }
  for (const auto& key : recorded["keys"].items()) {
    ASSERT_NE(file.metadata.find(key.key()), nullptr) << key.key();
    const Json value = to_json(*file.metadata.find(key.key()));
    EXPECT_TRUE(value.is_number() ? value.get<float>() == key.value().get<float>() : value == key.value()) << key.key();
  }
}

Draft::Draft(const std::string& family, const std::string& cases_name)
    : config(cases(cases_name).at(family)["config"]), tensors(make_arrays(cases(cases_name)[family]["shapes"])) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"})
    files[name] = read_file(data_path("tiny-lfm2") / name);
}

StringMap Draft::all_files() const {
  StringMap all = files;
  all.emplace("config.json", config.dump(2));
  if (!tensors.empty()) all.emplace("model.safetensors", to_safetensors(tensors));
  return all;
}

std::filesystem::path Converting::save(const StringMap& files) {
  std::filesystem::path folder = in / fresh_name() / "mon modèle";
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((folder / name).parent_path());
    write_file(folder / name, content);
  }
  return folder;
}

std::filesystem::path Converting::convert(const std::string& source, const std::string& output,
                                          const std::string& types) {
  ConvertOptions all = options;
  all.output = out / output;
  std::istringstream names(types);
  for (std::string name; std::getline(names, name, ',');) all.recipes.push_back(preset(name));
  Checkpoint checkpoint = open_checkpoint(source);
  Model model = describe_model(checkpoint);
  if (!adapter.empty()) merge_lora(locate(adapter), checkpoint, model);
  result = lfm::convert(checkpoint, model, all, progress);
  return result.artifacts.front().path;
}

}  // namespace lfm::testing
