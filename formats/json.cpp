#include "formats/json.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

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
    std::string_view word;
    for (const std::string_view candidate : {"Infinity", "-Infinity", "NaN"}) {
      if (!in_string && text.substr(i).starts_with(candidate)) word = candidate;
    }
    if (!word.empty()) {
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

}  // namespace

Json parse_json_object(std::string_view text, const std::string& where) {
  const std::string fix = "Mend the file or download it again";
  const auto visit = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > limits::kJsonDepth) throw Error(where, "the JSON is nested too deeply", fix);
    if (event == Json::parse_event_t::object_end && value.size() == 1 && value.value("__float__", Json()).is_string()) {
      value = std::strtod(value["__float__"].get<std::string>().c_str(), nullptr);
    }
    return true;
  };
  Json document;
  try {
    document = Json::parse(wrap_non_finite(text), visit);
  } catch (const Json::exception& error) {
    const std::string message = error.what();
    throw Error(where, "this is not valid UTF-8 JSON (" + message.substr(message.find("] ") + 2, 160) + ")", fix);
  }
  if (!document.is_object()) throw Error(where, "the JSON is not an object", fix);
  return document;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string_view without_bom(std::string_view text) { return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text; }

}  // namespace lfm
