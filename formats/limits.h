// Every limit on what a file may ask of us. Each lies well above any real model.
#pragma once

#include <cstdint>

namespace lfm::limits {

inline constexpr uint64_t kSafetensorsHeaderBytes = 100'000'000;  // The format's own limit.
inline constexpr uint64_t kGgufHeaderBytes = 256 << 20;
inline constexpr uint64_t kTextFileBytes = 256 << 20;
inline constexpr uint64_t kUnrangedBytes = 32 << 20;  // How far we read from a server that ignores ranges.
inline constexpr int64_t kTapValues = 1 << 24;
inline constexpr uint64_t kTensors = 1 << 20;
inline constexpr uint64_t kGgufKeys = 1 << 16;
inline constexpr uint64_t kGgufArrayElements = 1 << 24;  // In all of a header's arrays.
inline constexpr uint64_t kFrameBytes = 64 << 20;        // One compressed piece of a bundle, decompressed.
inline constexpr uint64_t kZipDirectoryBytes = 256 << 20;
inline constexpr uint64_t kPickleBytes = 64 << 20;
inline constexpr uint64_t kPickleSteps = 1 << 23;          // Each adds at most one value, so this bounds memory too.
inline constexpr uint64_t kDerivedMergeBytes = 256 << 20;  // Tried in finding the merges that ranked tokens imply.
inline constexpr int kTensorRank = 8;
inline constexpr int64_t kElements = int64_t{1} << 40;  // In one tensor, so that sums over a model cannot overflow.
inline constexpr int kJsonDepth = 128;
inline constexpr uint64_t kJsonValues = 1 << 22;  // In a config or the like, where each is an object in memory.
inline constexpr int64_t kLayers = 4096;
inline constexpr int64_t kExperts = 1 << 14;
inline constexpr int64_t kDimension = 1 << 24;
inline constexpr int64_t kStateDimension = 2048;  // Of a recurrent state, whose size no tensor bounds.
inline constexpr int64_t kVocabularyTokens = 1 << 22;
inline constexpr uint64_t kSplitPatterns = 32;
inline constexpr uint32_t kSplitSteps = 1 << 28;  // For one match of a split pattern.
inline constexpr uint64_t kNamedTemplates = 256;
inline constexpr uint64_t kTemplateBytes = 64 << 20;  // For the output of a chat template, and for each of its values.
inline constexpr uint64_t kTemplateSteps = 10'000'000;
inline constexpr int kTemplateNesting = 256;  // Of its syntax, and of its values.
inline constexpr int kTemplateCallDepth = 1024;
inline constexpr uint64_t kImageBytes = 512 << 20;
inline constexpr int64_t kImagePixels = int64_t{1} << 28;
inline constexpr uint64_t kPngChunkBytes = 64 << 20;  // Of what a PNG holds besides its pixels.
inline constexpr int kJpegScans = 500;                // Each is a pass over the whole image.
inline constexpr int64_t kImageTiles = 256;
inline constexpr int64_t kPatchSide = 64;
inline constexpr int64_t kCropPatches = 1 << 14;  // Which all attend to one another.

}  // namespace lfm::limits
