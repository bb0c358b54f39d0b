#pragma once

#include <cstddef>
#include <vector>

#include "kernels/kernels.hpp"

namespace td3::detail {

/// Zeroed floats in one block, handed out in pieces that each start on a cache line.
class AlignedBlock {
 public:
  /// What a piece of `size` floats takes up, the kernels' slack included.
  static constexpr std::size_t room(std::size_t size) {
    return (size + kernels::slack + line - 1) / line * line;
  }

  /// `total` is a sum of room()s. Zeroing also touches every page, so that no step has to.
  explicit AlignedBlock(std::size_t total) : lines_(total / line) {}

  float* take(std::size_t size) {
    float* piece = reinterpret_cast<float*>(lines_.data()) + used_;
    used_ += room(size);
    return piece;
  }

 private:
  static constexpr std::size_t line = 16;
  struct alignas(line * sizeof(float)) Line {
    float values[line];
  };

  std::vector<Line> lines_;
  std::size_t used_ = 0;
};

}  // namespace td3::detail
