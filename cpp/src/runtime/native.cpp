#include "runtime/native.hpp"

#include <algorithm>
#include <cstring>

namespace td3::detail {
namespace {

using namespace plan;

std::size_t round_up(std::size_t size, std::size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

std::size_t weight_room(const Plan& plan, std::size_t lanes) {
  std::size_t total = 0;
  for (const Step& step : plan.steps) {
    if (const Dense* dense = std::get_if<Dense>(&step.work)) {
      const std::size_t width = round_up(dense->outputs, lanes);
      total += AlignedBlock::room(dense->inputs * width) + AlignedBlock::room(width);
    }
  }
  return total;
}

std::size_t buffer_room(const Plan& plan) {
  std::size_t total = 0;
  for (const Buffer& buffer : plan.buffers) total += AlignedBlock::room(buffer.size);
  return total;
}

bool ends_in_relu(const Step& step) {
  const Map* map = std::get_if<Map>(&step.work);
  const Dense* dense = std::get_if<Dense>(&step.work);
  if (dense && dense->activation) map = &*dense->activation;
  return map && map->op == Op::Relu;
}

void copy(float* to, const float* from, std::size_t size) noexcept {
  if (size != 0) std::memcpy(to, from, size * sizeof(float));
}

}  // namespace

/// The plan's steps, bound to one thread's buffers.
class NativeBackend::Executor final : public Engine {
 public:
  explicit Executor(const NativeBackend& backend)
      : kernels_(backend.kernels_), memory_(buffer_room(backend.plan_)) {
    const Plan& plan = backend.plan_;
    std::vector<Slot> slots;
    for (const Buffer& buffer : plan.buffers) {
      slots.push_back({memory_.take(buffer.size), buffer.size});
      std::copy(buffer.constant.begin(), buffer.constant.end(), slots.back().data);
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
      std::visit([&](const auto& work) { execute(work, bound); }, bound.step->work);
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

  void apply(const Map& map, const float* const* inputs, Slot output) noexcept {
    kernels_.map[static_cast<std::size_t>(map.op)](inputs, output.data, output.size, map.a, map.b);
  }

  void execute(const Map& map, const Bound& bound) noexcept {
    apply(map, bound.inputs.data(), bound.output);
  }

  void execute(const Dense& dense, const Bound& bound) noexcept {
    const PackedLayer& packed = *bound.packed;
    // In this order, each row overwrites the padding that the one before it left.
    for (std::size_t row = 0; row < dense.rows; ++row) {
      packed.kernel(packed.layer, bound.inputs[0] + row * dense.inputs,
                    bound.output.data + row * dense.outputs, active_.data());
    }
    const float* sums = bound.output.data;
    if (dense.activation && !packed.layer.relu) apply(*dense.activation, &sums, bound.output);
  }

  void execute(const Copy& work, const Bound& bound) noexcept {
    float* to = bound.output.data;
    for (const Copy::Run& run : work.runs) {
      copy(to, bound.inputs[run.input] + run.offset, run.size);
      to += run.size;
    }
  }

  const kernels::Kernels& kernels_;
  AlignedBlock memory_;
  Slot observation_, state_in_, action_, state_out_;
  std::vector<Bound> steps_;
  std::vector<std::uint32_t> active_;
};

NativeBackend::NativeBackend(Plan plan, const kernels::Kernels& kernels)
    : plan_(std::move(plan)), kernels_(kernels), weights_(weight_room(plan_, kernels.lanes)) {
  std::vector<bool> has_zeros(plan_.buffers.size());
  for (Step& step : plan_.steps) {
    has_zeros[step.output] = ends_in_relu(step);
    Dense* dense = std::get_if<Dense>(&step.work);
    packed_.push_back(dense ? pack(*dense, has_zeros[step.inputs[0]]) : PackedLayer{});
    if (dense) dense->weights = std::vector<float>();
  }
}

NativeBackend::PackedLayer NativeBackend::pack(const Dense& dense, bool input_has_zeros) {
  const std::size_t width = round_up(dense.outputs, kernels_.lanes);
  const std::size_t in_registers = kernels::panel_vectors * kernels_.lanes;
  // In a narrow layer, listing the active inputs costs more than the weights that it saves.
  const bool sparse = input_has_zeros && width >= in_registers;
  const std::size_t panel = sparse ? width : in_registers;

  float* const weights = weights_.take(dense.inputs * width);
  float* const bias = weights_.take(width);
  std::copy(dense.bias.begin(), dense.bias.end(), bias);
  for (std::size_t column = 0; column < width; column += panel) {
    const std::size_t stride = std::min(panel, width - column);
    for (std::size_t input = 0; input < dense.inputs; ++input) {
      copy(weights + column * dense.inputs + input * stride,
           &dense.weights[input * dense.outputs + column], std::min(panel, dense.outputs - column));
    }
  }
  const bool relu = dense.activation && dense.activation->op == Op::Relu;
  return {sparse ? kernels_.sparse : kernels_.dense,
          {weights, bias, dense.inputs, width, panel, relu}};
}

std::unique_ptr<Engine> NativeBackend::make_engine() const {
  return std::make_unique<Executor>(*this);
}

}  // namespace td3::detail
