#include "runtime/native.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>

#include "plan/execute.hpp"

namespace td3::detail {
namespace {

using namespace plan;

void copy(float* to, const float* from, std::size_t size) noexcept {
  if (size != 0) std::memcpy(to, from, size * sizeof(float));
}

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

/// A layer's sizes as its kernel wants them, without the pointers.
kernels::DenseLayer lay_out(const Dense& dense, std::size_t lanes, bool sparse) {
  const std::size_t width = (dense.outputs + lanes - 1) / lanes * lanes;
  const std::size_t panel = sparse ? width : kernels::panel_vectors * lanes;
  return {nullptr, nullptr, dense.inputs, width, panel, is_relu(dense.activation)};
}

void pack(const Dense& dense, const kernels::DenseLayer& layer, float* to) {
  for (std::size_t column = 0; column < layer.width; column += layer.panel) {
    const std::size_t stride = std::min(layer.panel, layer.width - column);
    for (std::size_t input = 0; input < dense.inputs; ++input) {
      copy(to + column * dense.inputs + input * stride,
           dense.weights->data() + input * dense.outputs + column,
           std::min(layer.panel, dense.outputs - column));
    }
  }
}

}  // namespace

/// The plan's steps, bound to one thread's buffers.
class NativeBackend::Executor final : public Engine {
 public:
  explicit Executor(const NativeBackend& backend)
      : kernels_(backend.kernels_), memory_(room(backend)) {
    const Plan& plan = backend.plan_;
    std::vector<Slot> slots;
    for (std::size_t id = 0; id < plan.buffers.size(); ++id) {
      const std::size_t size = plan.buffers[id].size;
      slots.push_back(
          {is_variable(backend, id) ? memory_.take(size) : backend.constants_[id], size});
    }
    observation_ = slots[plan.observation];
    state_in_ = slots[plan.state_in];
    action_ = slots[plan.action];
    state_out_ = slots[plan.state_out];

    std::size_t most_inputs = 0;
    for (std::size_t i = 0; i < plan.steps.size(); ++i) {
      const Step& step = plan.steps[i];
      Bound& bound = steps_.emplace_back(Bound{&step, &backend.packed_[i], {}, slots[step.output]});
      for (const BufferId input : step.inputs) bound.inputs.push_back(slots[input].data);
      most_inputs = std::max(most_inputs, backend.packed_[i].layer.inputs);
    }
    active_.resize(most_inputs + kernels::slack);
  }

  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept override {
    copy(observation_.data, observation, observation_.size);
    copy(state_in_.data, state, state_in_.size);
    for (const Bound& bound : steps_) {
      std::visit([&](const auto& work) { perform(work, bound); }, bound.step->work);
    }
    copy(action, action_.data, action_.size);
    copy(next_state, state_out_.data, state_out_.size);
    return {};
  }

 private:
  struct Slot {
    float* data = nullptr;
    std::size_t size = 0;
  };

  struct Bound {
    const Step* step;
    const PackedLayer* packed;
    std::vector<const float*> inputs;
    Slot output;
  };

  static bool is_variable(const NativeBackend& backend, std::size_t id) {
    return !backend.constants_[id];
  }

  static std::size_t room(const NativeBackend& backend) {
    std::size_t total = 0;
    for (std::size_t id = 0; id < backend.constants_.size(); ++id) {
      if (is_variable(backend, id)) total += AlignedBlock::room(backend.plan_.buffers[id].size);
    }
    return total;
  }

  template <class Work>
  void perform(const Work& work, const Bound& bound) noexcept {
    execute(work, kernels_, {bound.inputs.data(), bound.output.data, bound.output.size});
  }

  void perform(const Dense& dense, const Bound& bound) noexcept {
    const PackedLayer& packed = *bound.packed;
    // In this order, each row overwrites the padding that the one before it left.
    for (std::size_t row = 0; row < dense.rows; ++row) {
      packed.kernel(packed.layer, bound.inputs[0] + row * dense.inputs,
                    bound.output.data + row * dense.outputs, active_.data());
    }
    const float* sums = bound.output.data;
    if (dense.activation && !packed.layer.relu) {
      execute(*dense.activation, kernels_, {&sums, bound.output.data, bound.output.size});
    }
  }

  const kernels::Kernels& kernels_;
  AlignedBlock memory_;
  Slot observation_, state_in_, action_, state_out_;
  std::vector<Bound> steps_;
  std::vector<std::uint32_t> active_;
};

NativeBackend::NativeBackend(Plan plan, const kernels::Kernels& kernels)
    : plan_(std::move(plan)), kernels_(kernels), packed_(plan_.steps.size()) {
  // Steps that share their weights, and lay them out alike, share the packed ones too.
  std::map<std::tuple<const void*, std::size_t, std::size_t>, float*> weights;
  const auto key = [](const Dense& dense, const kernels::DenseLayer& layer) {
    return std::tuple<const void*, std::size_t, std::size_t>(dense.weights.get(), layer.inputs,
                                                             layer.panel);
  };
  const std::vector<bool> rectified = rectified_buffers(plan_);
  std::size_t room = AlignedBlock::room(0);
  for (std::size_t i = 0; i < packed_.size(); ++i) {
    const Dense* dense = std::get_if<Dense>(&plan_.steps[i].work);
    if (!dense) continue;
    // Where a row of weights is short, listing the active inputs costs more than it saves.
    const std::size_t vectors = (dense->outputs + kernels.lanes - 1) / kernels.lanes;
    const bool pays =
        vectors >= kernels::panel_vectors || (kernels.lanes == 16 && dense->inputs >= 128);
    const bool sparse = rectified[plan_.steps[i].inputs[0]] && pays;
    const kernels::DenseLayer layer = lay_out(*dense, kernels.lanes, sparse);
    packed_[i] = {sparse ? kernels.sparse : kernels.dense, layer};
    room += AlignedBlock::room(layer.width);
    if (weights.try_emplace(key(*dense, layer)).second) {
      room += AlignedBlock::room(layer.inputs * layer.width);
    }
  }
  for (const Buffer& buffer : plan_.buffers) {
    if (!buffer.constant.empty()) room += AlignedBlock::room(buffer.size);
  }

  memory_ = AlignedBlock(room);
  float* const nothing = memory_.take(0);
  for (Buffer& buffer : plan_.buffers) {
    const std::vector<float> values = std::move(buffer.constant);
    constants_.push_back(buffer.size == 0 ? nothing
                         : values.empty() ? nullptr
                                          : memory_.take(buffer.size));
    copy(constants_.back(), values.data(), values.size());
  }
  for (std::size_t i = 0; i < packed_.size(); ++i) {
    Dense* dense = std::get_if<Dense>(&plan_.steps[i].work);
    if (!dense) continue;
    kernels::DenseLayer& layer = packed_[i].layer;
    float*& shared = weights[key(*dense, layer)];
    if (!shared) pack(*dense, layer, shared = memory_.take(layer.inputs * layer.width));
    float* const bias = memory_.take(layer.width);
    copy(bias, dense->bias.data(), dense->outputs);
    layer.weights = shared;
    layer.bias = bias;
    dense->weights = nullptr;
  }
}

std::unique_ptr<Engine> NativeBackend::make_engine() const {
  return std::make_unique<Executor>(*this);
}

}  // namespace td3::detail
