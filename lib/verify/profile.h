// What a model is apart from its weights, in a form that does not depend on its container, and the three stages that
// compare it.
#pragma once

#include "lib/model/model.h"
#include "lib/text/tokenizer.h"
#include "lib/verify/report.h"

namespace lfm {

Json settings_profile(const Model& model, Container container);
Json tokenizer_profile(const Tokenizer& tokenizer);
Json template_profile(const Vocabulary& vocabulary);

void compare_settings(const Json& source, const Json& file, Stage& stage);
void compare_tokenizers(const Json& source, const Json& file, Stage& stage);
void compare_templates(const Json& source, const Json& file, Stage& stage);

}  // namespace lfm
