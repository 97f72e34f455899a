#include "lib/model/draft.h"

#include <fmt/core.h>

#include <algorithm>

#include "lib/model/language_model.h"

namespace lfm {

bool lacks_tokenizer(const Checkpoint& source, const Model& model) {
  return model.family->purpose == Purpose::Draft && source.container != Container::Gguf &&
         !source.asset("tokenizer.json");
}

void borrow_tokenizer(const Checkpoint& target, const Model& draft, Checkpoint& source) {
  if (draft.family->purpose != Purpose::Draft || source.container == Container::Gguf)
    throw Error("--target", "it is for the checkpoint of a draft, and this is none", "Leave it out");
  Findings findings;
  const Model model = describe_language_model(target, findings);
  const auto require = [&](bool fits, int64_t Settings::* field, const std::string& own) {
    if (fits) return;
    throw Error(target.where, fmt::format("{}, but in the draft {}", model.explain(field), own),
                "Give the model that the draft was trained for");
  };
  for (const auto field : {&Settings::vocabulary, &Settings::hidden})
    require(model.settings.*field == draft.settings.*field, field, draft.explain(field));
  const int64_t last = std::ranges::max(draft.settings.target_layers);
  require(last < model.settings.layer_count, &Settings::layer_count, fmt::format("layer {} is read", last));

  source.weight_files.append_range(target.weight_files);
  source.asset = [own = std::move(source.asset),
                  files = vocabulary_files(load_vocabulary(target))](const std::string& name) {
    const auto found = files.find(name);
    return found != files.end() ? std::optional(found->second) : own(name);
  };
}

}  // namespace lfm
