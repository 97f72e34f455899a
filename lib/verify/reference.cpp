#include "lib/verify/reference.h"

#include <zstd.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/error.h"
#include "formats/frames.h"
#include "formats/limits.h"
#include "formats/safetensors.h"

namespace lfm {
namespace {

/// Changes with the layout, and with the probes, whose results a reference holds.
constexpr const char* kFormat = "lfmtool-reference-1";

[[noreturn]] void refuse(const std::string& where) {
  throw Error(where, "this is not a whole reference of this version of lfmtool",
              "Save it again with `lfmtool verify --save-reference`");
}

template <class T>
std::vector<T> read_array(const SafetensorsFile& file, std::string_view name, const std::string& where) {
  const auto tensor = std::ranges::find(file.tensors, name, &Tensor::name);
  if (tensor == file.tensors.end() || tensor->bytes % sizeof(T) != 0) refuse(where);
  std::vector<T> values(tensor->bytes / sizeof(T));
  tensor->read_rows(0, std::as_writable_bytes(std::span(values)));
  return values;
}

bool is_consistent(const Reference& reference) {
  const TopTokens& top = reference.top;
  const auto is_token = [&](TokenId id) { return id >= 0 && id < reference.vocabulary; };
  const auto is_window = [&](const auto& window) { return window.size() > 1 && std::ranges::all_of(window, is_token); };
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (reference.corpus.skip < 0 || reference.corpus.skip > limits::kDimension) return false;
  const size_t positions = reference.corpus.targets().size();
  return positions > 0 && top.width > 0 && top.width <= limits::kDimension && top.losses.size() == positions &&
         top.ids.size() == positions * top.width && top.log_probabilities.size() == top.ids.size() &&
         !reference.losses.empty() && std::ranges::all_of(top.ids, is_token) &&
         std::ranges::all_of(top.log_probabilities, is_finite) &&
         std::ranges::all_of(reference.corpus.windows, is_window);
}

}  // namespace

double Reference::expected_kl(double bits) const {
  const auto above = std::ranges::lower_bound(losses, bits, {}, &ExpectedLoss::bits);
  if (above == losses.end()) return losses.back().kl;
  // Each bit less doubles the error, and so quadruples the KL.
  if (above == losses.begin()) return above->kl * std::pow(4, above->bits - bits);
  const ExpectedLoss& below = above[-1];
  const double share = (bits - below.bits) / (above->bits - below.bits);
  return std::pow(below.kl, 1 - share) * std::pow(above->kl, share);
}

std::string write_reference(const Reference& reference) {
  Json facts = {
      {"name", reference.name},        {"vocabulary", reference.vocabulary}, {"windows", reference.corpus.windows},
      {"skip", reference.corpus.skip}, {"width", reference.top.width},       {"losses", Json::array()}};
  for (const ExpectedLoss& loss : reference.losses) facts["losses"].push_back({loss.bits, loss.kl});
  std::vector<Tensor> tensors;
  std::string data;
  const auto add = [&](const char* name, Type type, const auto& values) {
    const Bytes bytes = std::as_bytes(std::span(values));
    tensors.push_back({name, type, {std::ssize(values)}, nullptr, 0, bytes.size()});
    data.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  add("ids", Type::I32, reference.top.ids);
  add("log_probabilities", Type::F32, reference.top.log_probabilities);
  add("losses", Type::F32, reference.top.losses);
  add("profile", Type::U8, dump_json(*reference.profile));
  data.insert(0, safetensors_header(tensors, {{"format", kFormat}, {"facts", dump_json(facts)}}));
  if (data.size() > limits::kTextFileBytes)
    throw Error(reference.name, "the reference would be too large to load", "Lower --tokens");
  const std::vector<std::byte> frame = compress_frame(Type::U8, std::as_bytes(std::span(data)));
  return {reinterpret_cast<const char*>(frame.data()), frame.size()};
}

bool is_reference(const ByteSource& file) {
  uint32_t magic = 0;
  if (file.size() >= sizeof magic) file.read(0, std::as_writable_bytes(std::span(&magic, 1)));
  return magic == ZSTD_MAGICNUMBER;
}

Reference read_reference(const ByteSource& file) {
  const std::string& where = file.name();
  const std::string frame = read_all(file);
  const uint64_t size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size > limits::kTextFileBytes) refuse(where);
  std::string data(size, '\0');
  if (ZSTD_decompress(data.data(), size, frame.data(), frame.size()) != size) refuse(where);
  SafetensorsFile stored = read_safetensors(memory_source(where, std::move(data)));
  if (stored.metadata["format"] != kFormat) refuse(where);

  const std::vector<char> profile = read_array<char>(stored, "profile", where);
  Reference reference{.profile =
                          std::make_shared<const Json>(parse_json_object({profile.data(), profile.size()}, where))};
  try {
    const Json facts = parse_json_object(stored.metadata["facts"], where);
    facts.at("name").get_to(reference.name);
    facts.at("vocabulary").get_to(reference.vocabulary);
    facts.at("windows").get_to(reference.corpus.windows);
    facts.at("skip").get_to(reference.corpus.skip);
    reference.top = {facts.at("width"), read_array<TokenId>(stored, "ids", where),
                     read_array<float>(stored, "log_probabilities", where), read_array<float>(stored, "losses", where)};
    for (const Json& loss : facts.at("losses")) reference.losses.push_back({loss.at(0), loss.at(1)});
  } catch (const Json::exception&) {
    refuse(where);
  }
  if (!is_consistent(reference)) refuse(where);
  return reference;
}

}  // namespace lfm
