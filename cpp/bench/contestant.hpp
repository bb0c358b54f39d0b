#pragma once

#include <memory>
#include <string>
#include <vector>

namespace bench {

class Contestant {
 public:
  virtual ~Contestant() = default;
  /// Untimed. It gives the observation to one that wants it in a buffer of its own.
  virtual void give(const float*) {}
  /// What a paced loop does just before its deadline.
  virtual void prepare() {}
  virtual void step(const float* observation) = 0;

  /// The last step's.
  std::vector<float> action;
};

using Contestants = std::vector<std::unique_ptr<Contestant>>;

enum class Activation { none, relu, elu, tanh };

struct Layer {
  std::size_t inputs, outputs;
  /// [outputs][inputs]
  std::vector<float> weights;
  std::vector<float> bias;
  Activation activation;
};

/// One thread, with bound buffers. `library` is the path of libonnxruntime.
std::unique_ptr<Contestant> onnxruntime(const std::string& library, const std::string& policy,
                                        std::size_t inputs, std::size_t outputs);

// These give each way that may be the fastest. The caller tries them.

Contestants eigen(const std::vector<Layer>& layers);
/// Adds up `count` floats, and gives no action.
Contestants read_once(std::size_t count);

}  // namespace bench
