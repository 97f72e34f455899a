// Settings from and to a transformers `config.json`.
#pragma once

#include <string>
#include <string_view>

#include "formats/json.h"
#include "lib/model/config_reader.h"
#include "lib/model/model.h"

namespace lfm {

/// The language model's config as transformers would save it alone, out of a wrapper's or another library's.
Json language_config(const Json& config, const std::string& where);

/// transformers' config for one that the `mamba_ssm` package saved.
Json config_from_mamba_ssm(const Json& original, ConfigReader& config);

/// Reads `layer_types`, in which `other_name` is the family's other mixer. False if it is absent.
bool read_layer_types(ConfigReader& config, std::string_view other_name, Mixer other, Settings& settings);
void write_layer_types(const Settings& settings, std::string_view other_name, Json& config);

/// Fills in the model's family, settings and origins. Throws where it cannot go on.
void read_config(const Json& config, const std::string& where, Purpose purpose, Model& model, Findings& findings);

/// Reports the settings of `model`, which was read from `inner`, that its wrapper's config states otherwise.
void check_wrapper_keys(const Json& wrapper, const Json& inner, const std::string& where, const Model& model,
                        Findings& findings);

/// A config from which transformers builds this model.
Json write_config(const Model& model);

/// As the text of a file, with infinities spelt as Python spells them.
std::string dump_config(const Json& config);

}  // namespace lfm
