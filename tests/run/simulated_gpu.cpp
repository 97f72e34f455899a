#include "tests/run/simulated_gpu.h"

#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

#include "lib/run/cuda/dispatch.h"
#include "quant/codec.h"

namespace lfm::testing {
namespace {

using boost::context::fiber;
using cuda::kWarp, words::Packet, words::Quad;

struct Barrier {
  int arrived = 0, round = 0;
};

float widened(Type type, uint32_t bits) {
  return type == Type::BF16 ? words::from_bits(bits << 16) : words::from_half(bits & 0xFFFF);
}

/// What a lane shows to its warp.
struct Offer {
  float value;
  uint32_t number;
  const uint16_t* row;
  Quad left;
  Packet<uint32_t, 2> right;
};

struct Block {
  int threads;
  Barrier all;
  std::vector<Barrier> warps = std::vector<Barrier>(threads / kWarp);
  /// Two sets, used in turn, so that a lane may offer its next value while a slower one still reads the last.
  std::vector<Offer> offered = std::vector<Offer>(2 * threads);
  int64_t events = 0;
};

struct Thread {
  int index, block_x, block_y;
  float* shared;
  Block& block;
  fiber& scheduler;
  std::vector<std::pair<void*, Quad>> copies;

  void wait(Barrier& barrier, int count) const {
    const int round = barrier.round;
    ++block.events;
    if (++barrier.arrived == count) barrier = {0, round + 1};
    while (barrier.round == round) scheduler = std::move(scheduler).resume();
  }

  void sync() const { wait(block.all, block.threads); }

  /// The offers of the whole warp.
  const Offer* share(const Offer& offer) const {
    Barrier& barrier = block.warps[index / kWarp];
    Offer* offered = &block.offered[barrier.round % 2 * block.threads];
    offered[index] = offer;
    wait(barrier, kWarp);
    return offered + index - lane();
  }

  int lane() const { return index % kWarp; }
  static void await_inputs() {}
  static void prefetch(const void* /*address*/, int /*bytes*/) {}
  static float exp2(float x) { return std::exp2(x); }
  float exchange(float value, int mask) const { return share({value})[lane() ^ mask].value; }
  uint32_t warp_max(uint32_t number) const {
    return std::ranges::max(std::span(share({.number = number}), kWarp), {}, &Offer::number).number;
  }

  static uint32_t narrow(float a, float b, Type type) {
    uint32_t bits = 0;
    encode({type}, std::array{a, b}, std::as_writable_bytes(std::span(&bits, 1)));
    return bits;
  }

  /// The bytes arrive as late as they may, and what was there is lost as early.
  void copy(void* to, const void* from, bool is_real) {
    copies.emplace_back(to, is_real ? Quad::at(from) : Quad{});
    std::memset(to, 0xFF, sizeof(Quad));
  }
  void await_copies() {
    for (const auto& [to, bytes] : std::exchange(copies, {})) bytes.store(to);
  }

  // The layouts of the next two are those of the PTX manual.
  template <bool kTransposed>
  Quad load_tiles(const uint16_t* row) const {
    const Offer* lanes = share({.row = row});
    Quad tiles{};
    for (int i = 0; i < 8; ++i) {
      const int major = lane() / 4, minor = lane() % 4 * 2 + i % 2;
      const uint32_t value = kTransposed ? lanes[i / 2 * 8 + minor].row[major] : lanes[i / 2 * 8 + major].row[minor];
      tiles[i / 2] |= value << i % 2 * 16;
    }
    return tiles;
  }

  template <Type kType>
  void multiply(const Quad& left, const Packet<uint32_t, 2>& right, Packet<float, 4>& sums) const {
    const Offer* lanes = share({.left = left, .right = right});
    for (int i = 0; i < 4; ++i) {
      const int column = lane() % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k) {
        sums[i] += widened(kType, lanes[lane() / 4 * 4 + k % 8 / 2].left[k / 8 * 2 + i / 2] >> k % 2 * 16) *
                   widened(kType, lanes[column * 4 + k % 8 / 2].right[k / 8] >> k % 2 * 16);
      }
    }
  }
};

float value_at(Type type, const void* data, int64_t index) {
  return type == Type::F32 ? static_cast<const float*>(data)[index]
                           : widened(type, static_cast<const uint16_t*>(data)[index]);
}

class SimulatedGpu final : public cuda::Gpu {
 public:
  cuda::Capacity capacity() const override { return {2, 1 << 20}; }
  void wait() override { require_not_recording(); }

  std::shared_ptr<std::byte> allocate(size_t bytes, cuda::Place /*place*/) override {
    require_not_recording();
    const std::shared_ptr<std::byte[]> memory(new std::byte[bytes]);
    std::memset(memory.get(), 0xFF, bytes);
    return {memory, memory.get()};
  }

  void upload(Bytes from, void* to) override { copy(from.data(), to, from.size()); }
  void download(const void* from, MutableBytes to) override { copy(from, to.data(), to.size()); }
  void copy(const void* from, void* to, size_t bytes) override {
    require_not_recording();
    std::memcpy(to, from, bytes);
  }

  void launch(const cuda::Kernel& kernel) override {
    if (recording_ != nullptr) return recording_->push_back(kernel);
    cuda::dispatch(kernel, [&]<class Job, class Body>(const Job& job, Body) {
      run_grid(job.grid(), Job::kThreads, [&](Thread& thread) { Body::call(job, thread); });
    });
  }

  void multiply(const cuda::Gemm& gemm) override {
    require_not_recording();
    for (int64_t i = 0; i < gemm.batch * gemm.rows * gemm.columns; ++i) {
      const int64_t column = i % gemm.columns, row = i / gemm.columns % gemm.rows, set = i / gemm.columns / gemm.rows;
      float& out = gemm.out[set * gemm.out_batch_stride + row * gemm.out_row_stride + column];
      double sum = gemm.add ? out : 0;
      for (int64_t k = 0; k < gemm.depth; ++k) {
        const int64_t right =
            gemm.transposes_right ? column * gemm.right.row_stride + k : k * gemm.right.row_stride + column;
        sum += value_at(gemm.type, gemm.left.data, set * gemm.left.batch_stride + row * gemm.left.row_stride + k) *
               value_at(gemm.type, gemm.right.data, set * gemm.right.batch_stride + right);
      }
      out = static_cast<float>(sum);
    }
  }

  std::function<void()> record(const std::function<void()>& work) override {
    std::vector<cuda::Kernel> kernels;
    recording_ = &kernels;
    work();
    recording_ = nullptr;
    return [this, kernels] {
      for (const cuda::Kernel& kernel : kernels) launch(kernel);
    };
  }

 private:
  void require_not_recording() const {
    if (recording_ != nullptr) throw std::logic_error("only kernels can be recorded");
  }

  void run_grid(cuda::Grid grid, int threads, const std::function<void(Thread&)>& body) {
    for (int64_t at = grid.x * grid.y; at-- > 0;) {  // Backwards: nothing may rest on the order of blocks.
      Block block{threads};
      std::vector<float> shared(grid.shared_floats, NAN);
      std::vector<fiber> fibers;
      fibers.reserve(threads);
      for (int index = 0; index < threads; ++index) {
        fibers.emplace_back(std::allocator_arg, stacks_, [&, index](fiber&& scheduler) {
          Thread thread{index,    static_cast<int>(at % grid.x), static_cast<int>(at / grid.x), shared.data(), block,
                        scheduler};
          body(thread);
          ++block.events;
          return std::move(scheduler);
        });
      }
      // Each warp runs as far as it can before the next one starts, so a missing `sync` shows in one order or the
      // other.
      if (at % 2 == 1) std::ranges::reverse(fibers);
      while (std::ranges::any_of(fibers, [](const fiber& thread) { return static_cast<bool>(thread); })) {
        const int64_t at_start = block.events;
        for (int first = 0; first < threads; first += kWarp) {
          for (int64_t before = -1; std::exchange(before, block.events) != block.events;) {
            for (fiber& thread : std::span(fibers).subspan(first, kWarp)) {
              if (thread) thread = std::move(thread).resume();
            }
          }
        }
        if (block.events == at_start) throw std::logic_error("some threads never reach a barrier");
      }
    }
  }

  boost::context::pooled_fixedsize_stack stacks_{64 << 10};
  std::vector<cuda::Kernel>* recording_ = nullptr;
};

}  // namespace

std::unique_ptr<cuda::Gpu> simulated_gpu() { return std::make_unique<SimulatedGpu>(); }

}  // namespace lfm::testing
