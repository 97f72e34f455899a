#include "lib/text/vocabulary.h"

#include <tuple>

namespace lfm {

bool Vocabulary::operator==(const Vocabulary& other) const {
  const auto fields = [](const Vocabulary& v) {
    return std::tie(v.spelling, v.added_only_in_chats, v.tokens, v.types, v.merges, v.added_rules, v.split,
                    v.ignore_merges, v.nfc, v.add_bos, v.add_eos, v.bos, v.eos, v.pad, v.unk, v.stop_ids,
                    v.chat_template, v.named_templates);
  };
  return fields(*this) == fields(other);
}

}  // namespace lfm
