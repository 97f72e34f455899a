// The built-in recipes. Those with llama.cpp's names give each tensor the type that llama-quantize gives it.
#include <fmt/format.h>

#include <algorithm>

#include "formats/ascii.h"
#include "formats/error.h"
#include "lib/plan/recipe.h"

namespace lfm {
namespace {

struct Preset {
  std::string name, text;
};

Preset make(const char* name, const char* type, int file_type, const std::string& rules = "", const char* option = "") {
  return {name, fmt::format("[recipe]\nname = {}\nfile_type = {}\ndefault = {}\n{}[types]\n{}", name, file_type, type,
                            option, rules)};
}

std::vector<Preset> make_presets() {
  // llama.cpp's exceptions for models of 70B and with exactly eight experts.
  const std::string large = "attn_v = q5_k if layer_count = 80 and gqa >= 2\n";
  const std::string eight = "attn_k, attn_v = q8_0 if experts = 8\n";
  const std::string eight_out = eight + "attn_output = q5_k if experts = 8\n";
  const std::string head = "head = q6_k\n", spread = "attn_v = q6_k if spread\nffn_down* = q6_k if spread\n";
  const std::string iq4 = head + "attn_v = q5_k if gqa >= 4\nffn_down* = q5_k if first 1/8\n" + eight_out;
  const std::string on_device = "attention, embedding, head = 16bit\n";
  const char* own_head = "own_head = true\n";
  return {
      {"source", "[recipe]\nname = source\ndefault = source\n"},
      make("f32", "f32", 0),
      make("f16", "f16", 1),
      make("bf16", "bf16", 32),
      make("q8_0", "q8_0", 7),
      make("q6_k", "q6_k", 18, eight),
      make("q5_k_m", "q5_k", 17, head + spread + eight),
      make("q5_k_s", "q5_k", 16, head + eight),
      make("q5_1", "q5_1", 9, head + eight),
      make("q5_0", "q5_0", 8, head + eight),
      make("q4_k_m", "q4_k", 15, head + large + spread + eight_out),
      make("q4_k_s", "q4_k", 14,
           head + "attn_v = q5_k if first 4\nffn_down* = q5_k if first 1/8\n" + large + eight_out),
      make("q4_1", "q4_1", 3, head + eight),
      make("q4_0", "q4_0", 2, head + eight),
      make("iq4_nl", "iq4_nl", 25, iq4),
      make("iq4_xs", "iq4_xs", 30, iq4),
      make("q3_k_l", "q3_k", 13,
           head + "attn_v, attn_output, ffn_down* = q5_k\nattn_output = q3_k if experts = 8\n" + eight),
      make("q3_k_m", "q3_k", 12,
           head + "attn_v, attn_output, ffn_down* = q4_k\nattn_v = q5_k if first 2\nffn_down* = q5_k if first 1/16\n" +
               large + eight_out),
      make("q3_k_s", "q3_k", 11, head + large + eight_out),
      make("q2_k", "q2_k", 10,
           head + "attn_v, attn_output, ffn_down* = q3_k\nattn_v = q4_k if gqa >= 4\n" + large + eight_out),
      make("int8lin", "q8_0", 7, on_device),
      make("int8hu", "q8_0", 7, on_device + "head = q8_0\n", own_head),
      make("int8hu_sym", "q8_0", 7, on_device + "head = q8_0/127.5\n", own_head),
      make("int4lin", "q4_0/7", 2, on_device),
  };
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& entry : make_presets()) names.push_back(entry.name);
  return names;
}

Recipe preset(std::string_view name) {
  for (const Preset& entry : make_presets()) {
    if (entry.name == lowercase(name)) {
      Recipe recipe = parse_recipe(entry.text, "preset " + entry.name);
      recipe.is_preset = true;
      return recipe;
    }
  }
  throw Error(std::string(name), "there is no such type",
              fmt::format("Choose from {}", fmt::join(preset_names(), ", ")));
}

}  // namespace lfm
