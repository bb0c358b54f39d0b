#include "runtime/executor.hpp"

#include <cstring>
#include <type_traits>

#include "floats.hpp"
#include "plan/execute.hpp"
#include "weights/formats.hpp"

namespace td3::detail {

using namespace plan;

template <class Work>
void Executor::perform(const Bound& bound, const float* const* inputs, float* output,
                       std::size_t rows) noexcept {
  const Work& work = *static_cast<const Work*>(bound.work);
  if constexpr (std::is_same_v<Work, Dense>) {
    bound.layer->rows(*bound.layer, inputs[0], output, rows * work.rows);
  } else {
    execute(work, *bound.kernels, {inputs, output, rows * bound.output.size});
  }
}

template <class Work>
void Executor::bind(const Work& work, const kernels::Kernels& kernels,
                    const std::vector<Slot>& inputs, Slot output) {
  Bound& bound = steps_.emplace_back();
  bound.output = output;
  bound.perform = perform<Work>;
  bound.work = &work;
  bound.kernels = &kernels;
  bound.takes_rows = std::is_same_v<Work, Dense> || std::is_same_v<Work, Map> ||
                     std::is_same_v<Work, Reduce> || std::is_same_v<Work, Normalize>;
  for (const Slot& input : inputs) {
    bound.inputs.push_back(input.data);
    bound.strides.push_back(input.stride);
    bound.takes_rows &= input.stride != 0;
  }
  row_inputs_.resize(std::max(row_inputs_.size(), inputs.size()));
}

Executor::Executor(const NativeBackend& backend, std::size_t capacity) {
  const Plan& plan = backend.plan_;
  std::size_t room = 0;
  for (std::size_t id = 0; id < plan.buffers.size(); ++id) {
    if (!backend.constants_[id]) room += AlignedBlock::room(capacity * plan.buffers[id].size);
  }
  memory_ = AlignedBlock(room);
  std::vector<Slot> slots;
  for (std::size_t id = 0; id < plan.buffers.size(); ++id) {
    const std::size_t size = plan.buffers[id].size;
    float* const constant = backend.constants_[id];
    slots.push_back(
        {constant ? constant : memory_.take(capacity * size), size, constant ? 0 : size});
  }
  observation_ = slots[plan.observation];
  state_in_ = slots[plan.state_in];
  action_ = slots[plan.action];
  state_out_ = slots[plan.state_out];

  std::vector<bool> is_covered(plan.buffers.size());  // computed early, or watched already
  for (std::size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    const std::size_t first = steps_.size();
    const Slot output = slots[step.output];
    std::vector<Slot> inputs;
    for (const BufferId input : step.inputs) inputs.push_back(slots[input]);
    std::visit([&](const auto& work) { bind(work, backend.kernels_, inputs, output); }, step.work);
    if (const Dense* dense = std::get_if<Dense>(&step.work)) {
      const kernels::DenseLayer& layer = backend.layers_[i];
      steps_.back().layer = &layer;
      steps_.back().takes_rows &= dense->window_starts.empty();
      if (dense->rows == 1) steps_.back().dense_row = layer.row;
      if (dense->activation && !layer.relu)
        bind(*dense->activation, backend.kernels_, {output}, output);
    }
    if (!step.is_early) continue;
    early_end_ = steps_.size();
    steps_[first].is_early = steps_.back().is_early = true;
    for (const BufferId input : step.inputs) {
      if (!is_covered[input] && !backend.constants_[input])
        steps_[first].watched.push_back({slots[input].data, std::vector<float>(slots[input].size)});
      is_covered[input] = true;
    }
    is_covered[step.output] = true;
  }
}

inline void Executor::Bound::run() const noexcept {
  if (dense_row) return dense_row(*layer, inputs[0], output.data);
  perform(*this, inputs.data(), output.data, 1);
}

bool Executor::Bound::has_prepared_inputs() const noexcept {
  return std::all_of(watched.begin(), watched.end(), [](const Watched& input) {
    return !std::memcmp(input.data, input.prepared.data(), input.prepared.size() * sizeof(float));
  });
}

void Executor::prepare(const float* observation, const float* state) noexcept {
  copy_floats(observation_.data, observation, observation_.size);
  copy_floats(state_in_.data, state, state_in_.size);
  for (std::size_t i = 0; i < early_end_; ++i) {
    Bound& bound = steps_[i];
    if (bound.is_early && is_prepared_ && (is_prepared_ = bound.has_prepared_inputs())) continue;
    for (Watched& input : bound.watched)
      copy_floats(input.prepared.data(), input.data, input.prepared.size());
    bound.run();
  }
  is_prepared_ = early_end_ > 0;
  for (const Bound& bound : steps_) {
    if (bound.is_early || !bound.layer || !bound.layer->skips) continue;
    const auto* const weights = static_cast<const volatile char*>(bound.layer->weights);
    const std::size_t size = weights::info(bound.layer->format).packed_size(*bound.layer);
    for (std::size_t i = 0; i < size * sizeof(float); i += 64) (void)weights[i];
  }
}

Status Executor::run(const float* observation, const float* state, float* action,
                     float* next_state) noexcept {
  copy_floats(observation_.data, observation, observation_.size);
  if (state_in_.size) copy_floats(state_in_.data, state, state_in_.size);
  for (const Bound& bound : steps_) {
    if (is_prepared_ && bound.is_early && (is_prepared_ = bound.has_prepared_inputs())) continue;
    bound.run();
  }
  copy_floats(action, action_.data, action_.size);
  if (state_out_.size) copy_floats(next_state, state_out_.data, state_out_.size);
  return {};
}

void Executor::run_rows(const float* observations, const float* states, float* actions,
                        float* next_states, std::size_t rows) noexcept {
  is_prepared_ = false;
  copy_floats(observation_.data, observations, rows * observation_.size);
  copy_floats(state_in_.data, states, rows * state_in_.size);
  for (const Bound& bound : steps_) {
    if (bound.takes_rows) {
      bound.perform(bound, bound.inputs.data(), bound.output.data, rows);
      continue;
    }
    // In this order, each row overwrites what the one before it wrote past its end.
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t i = 0; i < bound.inputs.size(); ++i) {
        row_inputs_[i] = bound.inputs[i] + row * bound.strides[i];
      }
      bound.perform(bound, row_inputs_.data(), bound.output.data + row * bound.output.size, 1);
    }
  }
  for (std::size_t row = 0; row < rows; ++row) {
    copy_floats(actions + row * action_.size, action_.data + row * action_.stride, action_.size);
    copy_floats(next_states + row * state_out_.size, state_out_.data + row * state_out_.stride,
                state_out_.size);
  }
}

}  // namespace td3::detail
