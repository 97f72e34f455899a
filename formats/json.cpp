#include "formats/json.h"

#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

/// Rewrites bare non-finite numbers in the form that is valid JSON.
std::string wrap_non_finite(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view word = text[i] == 'I'   ? "Infinity"
                                  : text[i] == '-' ? "-Infinity"
                                  : text[i] == 'N' ? "NaN"
                                                   : "";
    if (!in_string && !word.empty() && text.substr(i).starts_with(word)) {
      out.append(R"({"__float__":")").append(word).append(R"("})");
      i += word.size() - 1;
      continue;
    }
    out += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\' && in_string && i + 1 < text.size()) out += text[++i];
  }
  return out;
}

[[noreturn]] void refuse(const std::string& where, const std::string& cause) {
  throw Error(where, cause, "Mend the file or download it again");
}

/// Builds a document in linear time, where the library's own builder searches an object for each key that it adds.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(const std::string& where) : where_(where), open_(1) {}

  Json& document() { return open_.front().values.front(); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }
  bool start_array(size_t /*size*/) override { return descend(); }
  bool start_object(size_t /*size*/) override { return descend(); }
  bool end_array() override { return add(ascend().values); }

  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_object() override {
    auto [keys, values] = ascend();
    if (keys.size() == 1 && keys[0] == "__float__" && values[0].is_string())
      return add(std::strtod(values[0].get<std::string>().c_str(), nullptr));
    Json::object_t members;
    members.reserve(keys.size());
    std::map<std::string_view, Json*> places;
    for (size_t i = 0; i < keys.size(); ++i) {
      // As in Python, a repeated key keeps its first place and its last value.
      Json*& place = places[keys[i]];
      if (place == nullptr) place = &members.emplace_back(keys[i], nullptr).second;
      *place = std::move(values[i]);
    }
    return add(std::move(members));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string message = error.what();
    refuse(where_, "this is not valid UTF-8 JSON (" + message.substr(message.find("] ") + 2, 160) + ")");
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    if (++count_ > limits::kJsonValues) refuse(where_, "the JSON holds more values than any real model's");
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool descend() {
    if (std::ssize(open_) > limits::kJsonDepth + 1) refuse(where_, "the JSON is nested too deeply");
    open_.emplace_back();
    return true;
  }

  Container ascend() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }

  const std::string& where_;
  std::vector<Container> open_;
  uint64_t count_ = 0;
};

}  // namespace

Json parse_json_object(std::string_view text, const std::string& where) {
  Builder builder(where);
  Json::sax_parse(wrap_non_finite(text), &builder);
  if (!builder.document().is_object()) refuse(where, "the JSON is not an object");
  return std::move(builder.document());
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string_view without_bom(std::string_view text) { return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text; }

}  // namespace lfm
