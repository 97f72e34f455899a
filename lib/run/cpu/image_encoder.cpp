#include "lib/run/image_encoder.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <numbers>

#include "lib/run/cpu/kv_cache.h"
#include "lib/run/cpu/multiplier.h"
#include "lib/run/cpu/rows.h"
#include "lib/run/matrix_loader.h"
#include "lib/support/batches.h"
#include "quant/codec.h"

namespace lfm {
namespace {

using cpu::Buffer;
using cpu::KvCache;
using cpu::Product;
using cpu::rows_of;
using RowSource = cpu::Multiplier::RowSource;

/// More rows at a time would push the activations out of the L2 cache.
constexpr int64_t kBatchRows = 512;
constexpr float kProjectorEpsilon = 1e-5F;

struct Linear {
  Matrix matrix;
  Vector bias;

  Product into(float* out, int64_t rows, bool add = false) const {
    return {&matrix, 0, rows, out, bias.empty() ? nullptr : bias.data(), add};
  }
};

struct Norm {
  Vector gain, bias;

  void apply(const float* x, float epsilon, float* out) const {
    cpu::layer_norm(x, gain.data(), bias.data(), epsilon, std::ssize(gain), out);
  }
};

struct Layer {
  Norm attention_norm;
  Linear query, key, value, out;
  Norm feed_forward_norm;
  Linear up, down;
};

}  // namespace

class ImageEncoder::Tower {
 public:
  Tower(const Vision& vision, Precision precision, ThreadPool& pool, const Progress& progress)
      : settings_(vision.settings),
        planar_(vision.planar),
        pool_(pool),
        multiplier_(precision, pool),
        cache_(precision == Precision::Exact ? Type::F32 : Type::F16, settings_.heads,
               settings_.width / settings_.heads),
        scores_(pool.size()) {
    using enum VisionPart;
    MatrixLoader loader(storage_);
    const auto vector = [&](VisionPart part, int layer, bool is_bias) {
      const Tensor* tensor = vision.find(part, layer, is_bias);
      return tensor == nullptr ? Vector() : tensor->read_floats();
    };
    const auto linear = [&](VisionPart part, int layer = kNoLayer) {
      return Linear{loader.matrix(*vision.find(part, layer), Role::Vision), vector(part, layer, true)};
    };
    const auto norm = [&](VisionPart part, int layer = kNoLayer) {
      return Norm{vector(part, layer, false), vector(part, layer, true)};
    };
    patches_ = linear(Patches);
    table_ = vector(Positions, kNoLayer, false);
    for (int i = 0; i < settings_.layers; ++i) {
      layers_.push_back({norm(AttentionNorm, i), linear(Query, i), linear(Key, i), linear(Value, i),
                         linear(AttentionOut, i), norm(FeedForwardNorm, i), linear(Up, i), linear(Down, i)});
    }
    final_norm_ = norm(FinalNorm);
    projector_norm_ = norm(ProjectorNorm);
    projector_up_ = linear(ProjectorUp);
    projector_down_ = linear(ProjectorDown);
    loader.read_unmapped(progress);
    if (precision != Precision::Fast || !cpu::has_bfloat_form()) return;
    for (Layer& layer : layers_) {
      for (Linear* one : {&layer.query, &layer.key, &layer.value, &layer.out, &layer.up, &layer.down})
        restore_bfloat(one->matrix);
    }
  }

  EncodedImage encode(const Image& image, const Progress& progress) {
    EncodedImage result{choose_tiling(image.size, settings_.image)};
    const std::vector<Image> crops = cut_crops(image, result.tiling, settings_.image, pool_);
    uint64_t done = 0;
    for (const Image& crop : crops) {
      const Extent grid{crop.size.width / settings_.image.patch, crop.size.height / settings_.image.patch};
      float* hidden = embed(crop, grid);
      for (const Layer& layer : layers_) {
        if (progress) progress("reading the image", done++, crops.size() * layers_.size());
        run(layer, hidden, grid.area());
      }
      result.crops.push_back(project(hidden, grid));
    }
    return result;
  }

 private:
  /// Half floats that were made from BF16 go back to it without loss, and are then multiplied twice as fast.
  void restore_bfloat(Matrix& matrix) {
    if (matrix.type != Type::F16) return;
    constexpr int64_t kPiece = 4096;
    const int64_t count = matrix.rows * matrix.columns;
    const auto copy = std::make_shared<Buffer<std::byte>>();
    std::byte* out = copy->reserve(matrix.bytes());
    std::atomic<bool> lossy = false;
    const int64_t pieces = (count - 1) / kPiece + 1, tasks = pool_.size();
    pool_.for_each(tasks, [&](int64_t task, int /*thread*/) {
      std::array<float, kPiece> values{};
      for (int64_t piece = pieces * task / tasks; piece < pieces * (task + 1) / tasks && !lossy; ++piece) {
        const std::span some = std::span(values).first(std::min(kPiece, count - piece * kPiece));
        decode(Type::F16, {matrix.data + 2 * piece * kPiece, 2 * some.size()}, some);
        if (!cpu::fits_bfloat(some.data(), std::ssize(some))) lossy = true;
        lfm::encode({Type::BF16}, some, {out + 2 * piece * kPiece, 2 * some.size()});
      }
    });
    if (lossy) return;
    matrix.type = Type::BF16;
    matrix.data = out;
    storage_.push_back(copy);
  }

  void multiply(std::initializer_list<Product> products, const RowSource& source) { multiplier_.run(products, source); }

  RowSource normed(const float* rows, const Norm& norm) const {
    return [this, rows, &norm](int64_t row, float* scratch) {
      norm.apply(rows + row * settings_.width, settings_.epsilon, scratch);
      return scratch;
    };
  }

  float* embed(const Image& crop, Extent grid) {
    if (grid != grid_) {
      const int64_t side = std::llround(std::sqrt(settings_.positions));
      positions_ = resize(table_, {side, side}, grid);
      grid_ = grid;
    }
    float* hidden = hidden_.reserve(positions_.size());
    std::ranges::copy(positions_, hidden);
    const ImageSettings& image = settings_.image;
    const int64_t side = image.patch, pixel_step = planar_ ? 1 : Image::kChannels,
                  colour_step = planar_ ? side * side : 1;
    in_even_batches(grid.area(), kBatchRows, [&](int64_t first, int64_t count) {
      multiply({patches_.into(hidden + first * settings_.width, count, true)}, [&](int64_t row, float* values) {
        const int64_t top = (first + row) / grid.width * side, left = (first + row) % grid.width * side;
        for (int64_t y = 0; y < side; ++y) {
          const uint8_t* level = crop.row(top + y) + left * Image::kChannels;
          for (int64_t pixel = y * side; pixel < (y + 1) * side; ++pixel) {
            for (int64_t colour = 0; colour < Image::kChannels; ++colour)
              values[pixel * pixel_step + colour * colour_step] =
                  (*level++ - 255 * image.mean[colour]) / (255 * image.deviation[colour]);
          }
        }
        return values;
      });
    });
    return hidden;
  }

  void run(const Layer& layer, float* hidden, int64_t rows) {
    const int64_t width = settings_.width, size = cache_.head_size();
    float* queries = queries_.reserve(rows * width);
    float* inner = inner_.reserve(std::min(rows, kBatchRows) * std::max(2 * width, settings_.inner));
    cache_.reserve(0, rows);
    in_even_batches(rows, kBatchRows, [&](int64_t first, int64_t count) {
      float *keys = inner, *values = inner + count * width;
      multiply({layer.query.into(queries + first * width, count), layer.key.into(keys, count),
                layer.value.into(values, count)},
               normed(hidden + first * width, layer.attention_norm));
      pool_.for_each(settings_.heads, [&](int64_t head, int /*thread*/) {
        for (int64_t row = 0, at = head * size; row < count; ++row, at += width)
          cache_.store(head, first + row, keys + at, values + at);
      });
    });
    attend(queries, rows);
    in_even_batches(rows, kBatchRows, [&](int64_t first, int64_t count) {
      float* batch = hidden + first * width;
      multiply({layer.out.into(batch, count, true)}, rows_of(queries + first * width, width));
      multiply({layer.up.into(inner, count)}, normed(batch, layer.feed_forward_norm));
      multiply({layer.down.into(batch, count, true)}, [&](int64_t row, float* scratch) {
        cpu::tanh_gelu(inner + row * settings_.inner, settings_.inner, scratch);
        return scratch;
      });
    });
  }

  /// Every patch sees all. Each query's result takes its place.
  void attend(float* queries, int64_t rows) {
    constexpr int64_t kPerTask = 32 * KvCache::kQueries;
    const int64_t tasks_per_head = (rows - 1) / kPerTask + 1;
    pool_.for_each(settings_.heads * tasks_per_head, [&](int64_t task, int thread) {
      const int64_t head = task / tasks_per_head, start = task % tasks_per_head * kPerTask;
      for (int64_t first = start; first < std::min(rows, start + kPerTask); first += KvCache::kQueries) {
        std::array<KvCache::Query, KvCache::kQueries> together;
        const int64_t taken = std::min(KvCache::kQueries, rows - first);
        for (int64_t i = 0; i < taken; ++i) {
          float* query = queries + (first + i) * settings_.width + head * cache_.head_size();
          together[i] = {query, 0, rows, query};
        }
        cache_.attend(head, std::span(together).first(taken), scores_[thread]);
      }
    });
  }

  /// Joins each square of patches, row by row, into one token.
  Vector project(const float* hidden, Extent grid) {
    const int64_t merge = settings_.image.merge, across = grid.width / merge, tokens = grid.area() / (merge * merge),
                  width = settings_.width, inner_width = settings_.projector_inner;
    Vector result(tokens * settings_.output);
    in_even_batches(tokens, kBatchRows, [&](int64_t first, int64_t count) {
      float* inner = inner_.reserve(count * inner_width);
      multiply({projector_up_.into(inner, count)}, [&](int64_t row, float* joined) {
        const int64_t top = (first + row) / across * merge, left = (first + row) % across * merge;
        for (int64_t i = 0; i < merge * merge; ++i)
          final_norm_.apply(hidden + ((top + i / merge) * grid.width + left + i % merge) * width, settings_.epsilon,
                            joined + i * width);
        if (settings_.projector_norm) projector_norm_.apply(joined, kProjectorEpsilon, joined);
        return joined;
      });
      multiply({projector_down_.into(&result[first * settings_.output], count)}, [&](int64_t row, float* scratch) {
        std::transform(inner + row * inner_width, inner + (row + 1) * inner_width, scratch,
                       [](float x) { return 0.5F * x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)); });
        return scratch;
      });
    });
    return result;
  }

  VisionSettings settings_;
  bool planar_;
  ThreadPool& pool_;
  std::vector<std::shared_ptr<const void>> storage_;
  Linear patches_, projector_up_, projector_down_;
  Norm final_norm_, projector_norm_;
  Vector table_;
  std::vector<Layer> layers_;

  cpu::Multiplier multiplier_;
  KvCache cache_;
  Extent grid_;
  Vector positions_;  ///< The table at the size of `grid_`.
  Buffer<float> hidden_, queries_, inner_;
  std::vector<Buffer<float>> scores_;
};

ImageEncoder::ImageEncoder(const Vision& vision, Precision precision, ThreadPool& pool, const Progress& progress)
    : tower_(std::make_unique<Tower>(vision, precision, pool, progress)) {}

ImageEncoder::~ImageEncoder() = default;

EncodedImage ImageEncoder::encode(const Image& image, const Progress& progress) {
  return tower_->encode(image, progress);
}

}  // namespace lfm
