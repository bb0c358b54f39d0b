#include "runtime/native.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "runtime/executor.hpp"
#include "weights/formats.hpp"

namespace td3::detail {
namespace {

using namespace plan;

bool is_relu(const std::optional<Map>& map) { return map && map->op == Op::Relu; }

/// For each buffer, whether it holds the results of a Relu.
std::vector<bool> rectified_buffers(const Plan& plan) {
  std::vector<bool> rectified(plan.buffers.size());
  for (const Step& step : plan.steps) {
    if (const Map* map = std::get_if<Map>(&step.work)) rectified[step.output] = is_relu(*map);
    if (const Dense* dense = std::get_if<Dense>(&step.work)) {
      rectified[step.output] = is_relu(dense->activation);
    }
  }
  return rectified;
}

}  // namespace

NativeBackend::NativeBackend(Plan plan, const kernels::Kernels& kernels)
    : plan_(std::move(plan)), kernels_(kernels) {
  find_early_steps(plan_);
  read_windows_in_place(plan_);
  layers_.resize(plan_.steps.size());
  // Steps that share their weights, and lay them out alike, share the packed ones too.
  std::map<std::tuple<const void*, std::size_t, std::size_t>, float*> packed;
  const auto key = [](const Dense& dense, const kernels::DenseLayer& layer) {
    return std::tuple<const void*, std::size_t, std::size_t>(dense.weights.get(), layer.inputs,
                                                             layer.panel);
  };
  const std::vector<bool> rectified = rectified_buffers(plan_);
  std::size_t room = AlignedBlock::room(0);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const Dense* dense = std::get_if<Dense>(&plan_.steps[i].work);
    if (!dense) continue;
    const kernels::DenseLayer& layer = layers_[i] =
        weights::info(dense->format)
            .lay_out(kernels, {dense->rows, dense->inputs, dense->outputs,
                               rectified[plan_.steps[i].inputs[0]], is_relu(dense->activation),
                               !dense->window_starts.empty()});
    room += AlignedBlock::room(layer.width);
    if (packed.try_emplace(key(*dense, layer)).second) {
      room += AlignedBlock::room(weights::info(layer.format).packed_size(layer));
    }
  }
  for (const Buffer& buffer : plan_.buffers) {
    if (!buffer.constant.empty()) room += AlignedBlock::room(buffer.size);
  }

  memory_ = AlignedBlock::for_weights(room);
  float* const nothing = memory_.take(0);
  for (Buffer& buffer : plan_.buffers) {
    const std::vector<float> values = std::move(buffer.constant);
    constants_.push_back(buffer.size == 0 ? nothing
                         : values.empty() ? nullptr
                                          : memory_.take(buffer.size));
    std::copy(values.begin(), values.end(), constants_.back());
  }
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    Dense* dense = std::get_if<Dense>(&plan_.steps[i].work);
    if (!dense) continue;
    kernels::DenseLayer& layer = layers_[i];
    float* const bias = memory_.take(layer.width);
    std::copy(dense->bias.begin(), dense->bias.end(), bias);
    float*& shared = packed[key(*dense, layer)];
    const weights::FormatInfo& format = weights::info(layer.format);
    if (!shared) format.pack(*dense, layer, shared = memory_.take(format.packed_size(layer)));
    layer.weights = shared;
    layer.bias = bias;
    layer.window_starts = dense->window_starts.data();
    layer.window_offsets = dense->window_offsets.data();
    dense->weights = nullptr;
  }
}

std::size_t NativeBackend::floats_per_row() const {
  std::size_t total = 0;
  for (std::size_t id = 0; id < constants_.size(); ++id) {
    if (!constants_[id]) total += plan_.buffers[id].size;
  }
  return total;
}

std::unique_ptr<Engine> NativeBackend::make_engine() const {
  return std::make_unique<Executor>(*this);
}

}  // namespace td3::detail
