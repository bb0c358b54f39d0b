// Every set of int8 kernels that this processor has, against plain loops in double.
#include <doctest/doctest.h>

#include <cmath>

#include "kernels/dispatch.hpp"
#include "models.hpp"
#include "runtime/aligned.hpp"
#include "weights/formats.hpp"

using namespace test;
using namespace td3::detail;

namespace {

struct Packed {
  Packed(const kernels::Int8Kernels& set, Floats floats, std::size_t outputs, bool relu) {
    dense.inputs = floats.size() / outputs;
    dense.outputs = outputs;
    dense.weights = std::make_shared<const Floats>(std::move(floats));
    weights::int8.round(dense);
    layer = set.lay_out({1, dense.inputs, outputs, false, relu, false});
    const std::size_t size = weights::int8.packed_size(layer);
    memory = AlignedBlock(AlignedBlock::room(size));
    float* const packed = memory.take(size);
    weights::int8.pack(dense, layer, packed);
    bias.assign(layer.width, 0.25f);
    layer.weights = packed;
    layer.bias = bias.data();
  }

  /// The slack behind the inputs is NaN, which no kernel may mind.
  Floats run(Floats inputs, bool is_batch) const {
    const std::size_t rows = inputs.size() / dense.inputs;
    inputs.resize(inputs.size() + kernels::slack, NAN);
    Floats outputs(rows * dense.outputs + kernels::slack);
    if (is_batch) layer.rows(layer, inputs.data(), outputs.data(), rows);
    for (std::size_t r = 0; r < rows && !is_batch; ++r)
      layer.row(layer, &inputs[r * dense.inputs], &outputs[r * dense.outputs]);
    outputs.resize(rows * dense.outputs);
    return outputs;
  }

  double expected(const float* inputs, std::size_t output) const {
    double sum = 0;
    for (std::size_t i = 0; i < dense.inputs; ++i)
      sum += double{inputs[i]} * (*dense.weights)[i * dense.outputs + output];
    sum = sum * dense.scales[output] + 0.25;
    return layer.relu ? std::max(sum, 0.0) : sum;
  }

  plan::Dense dense;
  kernels::DenseLayer layer;
  AlignedBlock memory{0};
  Floats bias;
};

std::vector<const kernels::Int8Kernels*> sets() { return kernels::int8_for(kernels::choose("")); }

}  // namespace

TEST_CASE("int8 kernels give the sum of the rounded weights' products, alone and in a batch") {
  std::mt19937 random(8);
  for (const kernels::Int8Kernels* set : sets()) {
    for (const std::size_t inputs : {1u, 17u, 64u, 1023u, 1024u, 2050u}) {
      for (const std::size_t outputs : {1u, 17u, 32u, 45u, 64u, 112u, 130u}) {
        CAPTURE(std::string(set->name));
        CAPTURE(inputs);
        CAPTURE(outputs);
        const Packed packed(*set, random_floats(inputs * outputs, random), outputs, inputs % 2);
        const Floats rows = random_floats(4 * inputs, random), got = packed.run(rows, false);
        CHECK(packed.run(rows, true) == got);
        double worst = 0;
        for (std::size_t i = 0; i < got.size(); ++i) {
          const double expected = packed.expected(&rows[i / outputs * inputs], i % outputs);
          worst = std::max(worst, std::abs(got[i] - expected));
        }
        // With inputs of 8 bits, it would be fifty times as much.
        CHECK(worst < 1e-3 * std::sqrt(double(inputs)));
      }
    }
  }
}

TEST_CASE("the largest int8 weights and inputs neither saturate nor overflow") {
  for (const kernels::Int8Kernels* set : sets()) {
    for (const float weight : {-1.0f, 1.0f}) {
      const Packed packed(*set, Floats(3000 * 20, weight), 20, false);
      for (const float input : {-1e30f, -3.0f, 0.0f, 1e-36f, 3.0f, 1e30f}) {
        CAPTURE(std::string(set->name));
        CHECK(packed.run(Floats(3000, input), false).back() ==
              doctest::Approx(3000.0 * weight * input + 0.25).epsilon(1e-6));
      }
    }
  }
}

TEST_CASE("NaN or infinity in any input of an int8 layer makes all its outputs NaN") {
  for (const kernels::Int8Kernels* set : sets()) {
    const Packed packed(*set, Floats(1030 * 20, 0), 20, true);
    for (const std::size_t place : {0u, 15u, 1023u, 1029u}) {
      for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
        Floats inputs(1030, 1);
        inputs[place] = bad;
        for (const float output : packed.run(inputs, false)) CHECK(std::isnan(output));
      }
    }
  }
}
