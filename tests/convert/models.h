// Small checkpoints to edit, save and convert. tests/oracle/convert_models.py makes the same ones.
#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "lib/convert/convert.h"
#include "tests/support/testing.h"

namespace lfm::testing {

/// The cases in tests/data/convert/NAME.json.
const Json& cases(std::string_view name);

/// Integers from -128 to 127 that depend on `name` alone.
std::vector<float> noise(const std::string& name, size_t count);

struct Array {
  Shape shape;
  std::vector<float> values;
  Type type = Type::BF16;
  std::string raw;  ///< Stored instead of `values`, for a type without an encoder.

  bool operator==(const Array&) const = default;
};
using Arrays = std::map<std::string, Array>;

/// A tensor in `copies` takes the values of the one named there.
Arrays make_arrays(const Json& shapes, const Json& copies = Json::object());
std::string to_safetensors(const Arrays& arrays);
Arrays read_arrays(const std::filesystem::path& source);

/// Holds a GGUF to what a case records of llama.cpp's converter.
void expect_like_llama_cpp(const std::filesystem::path& path, const Json& recorded);

struct Draft {
  explicit Draft(const std::string& family, const std::string& cases_name = "families");

  /// Adds `config.json`, and `model.safetensors` if there are tensors, to `files`.
  StringMap all_files() const;

  Json config;
  Arrays tensors;
  StringMap files;
};

class Converting : public ::testing::Test {
 protected:
  /// In a new folder each time.
  std::filesystem::path save(const StringMap& files);
  std::filesystem::path save(const Draft& draft) { return save(draft.all_files()); }

  /// Returns the first output's path. `types` has commas.
  std::filesystem::path convert(const std::string& source, const std::string& output,
                                const std::string& types = "source");
  /// To a BF16 GGUF, in a new file each time.
  std::filesystem::path gguf(const Draft& draft) { return convert(save(draft), fresh_name() + ".gguf", "bf16"); }
  std::string fresh_name() { return std::to_string(++names_); }

  TempDir in, out;
  ConvertOptions options;
  Progress progress;
  std::string adapter;
  Converted result;

 private:
  int names_ = 0;
};

}  // namespace lfm::testing
