// The least that a dense step can take: reading every weight once, and nothing else.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>

#include "contestant.hpp"

namespace bench {
namespace {

#if defined(__AVX512F__)
constexpr std::size_t widest = 64;
#elif defined(__AVX__)
constexpr std::size_t widest = 32;
#else
constexpr std::size_t widest = 16;
#endif

template <std::size_t Bytes, bool Prefetch>
class ReadOnce final : public Contestant {
 public:
  /// On a huge page where there is one, so that the cache holds as much as it can.
  explicit ReadOnce(std::size_t count) : groups_(count * sizeof(float) / sizeof(Group)) {
    constexpr std::size_t page = 2 << 20;
    const std::size_t size = (count * sizeof(float) / page + 1) * page;
    weights_.reset(static_cast<Group*>(std::aligned_alloc(page, size)));
    if (!weights_) throw std::bad_alloc();
    madvise(weights_.get(), size, MADV_HUGEPAGE);
    std::memset(weights_.get(), 0x3C, size);
  }

  void step(const float*) override {
    Group sums = {};
    for (std::size_t i = 0; i < groups_; ++i) {
#pragma GCC unroll 8
      for (std::size_t v = 0; v < 8; ++v) {
        const Floats& weight = weights_[i].vectors[v];
        if (Prefetch && v * Bytes % 64 == 0) __builtin_prefetch(&weight + 1024 / Bytes);
        sums.vectors[v] += weight;
      }
    }
    Floats total = {};
    for (const Floats& sum : sums.vectors) total += sum;
    total_ = total;
  }

 private:
  typedef float Floats __attribute__((vector_size(Bytes)));
  struct Group {
    Floats vectors[8];
  };

  std::size_t groups_;
  std::unique_ptr<Group[], void (*)(void*)> weights_{nullptr, std::free};
  volatile Floats total_;
};

}  // namespace

Contestants read_once(std::size_t count) {
  Contestants all;
  all.push_back(std::make_unique<ReadOnce<widest, true>>(count));
  all.push_back(std::make_unique<ReadOnce<widest, false>>(count));
  all.push_back(std::make_unique<ReadOnce<widest / 2, false>>(count));
  return all;
}

}  // namespace bench
