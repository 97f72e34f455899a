// The yardstick for a lossy file: its source, rounded here to the same types.
#pragma once

#include <functional>

#include "lib/model/model.h"

namespace lfm {

/// `type` if there is an encoder for it, and otherwise one that loses no less.
Type encodable_like(Type type);

/// `source` with the row order, folded settings and factors of `file`, and with a head of its own if `file` has one.
Model arranged_like(Model source, const Model& file, bool as_gguf);

/// Views that round each weight as it is read. A weight stays as it is where its rows do not fit the type.
Model rounded(Model model, const std::function<Type(const Weight&)>& type_of);

/// The tensor of `file` that does the job of a source's `weight`, or null.
const Tensor* counterpart_in(const Model& file, const Weight& weight);

/// `source`, already arranged, with each weight in the type that `file` gives it.
Model twin_of(Model source, const Model& file);

}  // namespace lfm
