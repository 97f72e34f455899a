// A tower's settings from and to transformers' configs, and the keys of an mmproj file.
#pragma once

#include "lib/model/vision.h"

namespace lfm {

inline constexpr const char* kProcessorAsset = "processor_config.json";
inline constexpr const char* kPreprocessorAsset = "preprocessor_config.json";
inline constexpr const char* kProjectorArchitecture = "clip";

/// Fills in all of `vision` but its weights. Throws for a setting that is absurd or not implemented.
void read_vision_settings(const Checkpoint& checkpoint, Vision& vision, Findings& findings);

/// The kind of tower that an mmproj file holds. Empty for any other file.
std::string projector_type(const GgufMetadata& metadata);
void write_vision_settings(const Vision& vision, GgufMetadata& metadata);

/// The wrapper's config, without its `text_config`.
Json write_vision_config(const Vision& vision);
Json write_processor_config(const Vision& vision);

}  // namespace lfm
