// Finds the work that does not need the observation, so that prepare() can do it beforehand.
#include <algorithm>
#include <map>
#include <type_traits>

#include "kernels/dispatch.hpp"
#include "plan/execute.hpp"

namespace td3::detail::plan {
namespace {

// For fewer products, the copies around a layer's two parts take longer than the early one.
constexpr std::size_t least_early_products = 4096;

/// What an element depends on. One that is `fixed` is the same in this step of every episode, such
/// as a flag that says that the history has been filled.
enum class Source : std::uint8_t { fixed, memory, observation };

/// Follows each element through a plan, without knowing the observation.
class Trace {
 public:
  /// For the second step of an episode.
  explicit Trace(const Plan& plan) {
    for (const Buffer& buffer : plan.buffers) {
      sources_.emplace_back(buffer.size, Source::fixed);
      values_.emplace_back(buffer.constant).resize(buffer.size + kernels::slack);
    }
    std::vector<Source>& observation = sources_[plan.observation];
    std::fill(observation.begin(), observation.end(), Source::observation);
    follow(plan);
    values_[plan.state_in] = values_[plan.state_out];
    sources_[plan.state_in] = sources_[plan.state_out];
    for (Source& source : sources_[plan.state_in]) source = std::min(source, Source::memory);
    follow(plan);
  }

  /// The latest that any of `count` elements from `first` on is known.
  Source source(BufferId id, std::size_t first, std::size_t count) const {
    const Source* const from = sources_[id].data() + first;
    return count ? *std::max_element(from, from + count) : Source::fixed;
  }
  Source source(BufferId id) const { return source(id, 0, sources_[id].size()); }

 private:
  void follow(const Plan& plan) {
    for (const Step& step : plan.steps) {
      std::visit([&](const auto& work) { follow(work, step); }, step.work);
      // With zero for whatever is unknown, a product with a fixed zero comes out right.
      for (std::size_t i = 0; i < sources_[step.output].size(); ++i) {
        if (sources_[step.output][i] != Source::fixed) values_[step.output][i] = 0;
      }
    }
  }

  template <class Work>
  void compute(const Work& work, const Step& step) {
    std::vector<const float*> inputs;
    for (const BufferId input : step.inputs) inputs.push_back(values_[input].data());
    execute(work, kernels::baseline(),
            {inputs.data(), values_[step.output].data(), sources_[step.output].size()});
  }

  void follow(const Copy& copy, const Step& step) {
    compute(copy, step);
    Source* to = sources_[step.output].data();
    copy.for_each([&](auto input, auto offset) { *to++ = sources_[step.inputs[input]][offset]; });
  }

  void follow(const Map& map, const Step& step) {
    compute(map, step);
    for (std::size_t i = 0; i < sources_[step.output].size(); ++i) {
      const auto of = [&](std::size_t side) {
        return side < step.inputs.size() ? sources_[step.inputs[side]][i] : Source::fixed;
      };
      const auto is = [&](std::size_t side, float value) {
        return of(side) == Source::fixed && values_[step.inputs[side]][i] == value;
      };
      Source& result = sources_[step.output][i] = std::max({of(0), of(1), of(2)});
      if ((map.op == Op::Mul || map.op == Op::MulAdd) && (is(0, 0) || is(1, 0))) result = of(2);
      if (map.op == Op::Where && of(0) == Source::fixed) result = of(is(0, 1) ? 1 : 2);
    }
  }

  /// These make each row of the output from that row of the input, or else from all of it.
  template <class Work>
  void follow(const Work& work, const Step& step) {
    std::vector<Source>& output = sources_[step.output];
    std::size_t rows = 1;
    if constexpr (std::is_same_v<Work, Dense>) rows = work.rows;
    if constexpr (std::is_same_v<Work, Reduce>) rows = output.size();
    if constexpr (std::is_same_v<Work, Normalize>) rows = output.size() / work.size;
    for (std::size_t row = 0; row < rows; ++row) {
      Source latest = Source::memory;
      for (const BufferId input : step.inputs) {
        const std::size_t size = sources_[input].size() / rows;
        latest = std::max(latest, source(input, row * size, size));
      }
      std::fill_n(output.data() + row * (output.size() / rows), output.size() / rows, latest);
    }
  }

  std::vector<std::vector<Source>> sources_;
  std::vector<std::vector<float>> values_;
};

/// Appends to a plan the steps that stand for a dense layer with early and late inputs.
class Splitter {
 public:
  /// It splits a single row by its inputs, and several rows, as in a convolution over a history,
  /// by rows.
  Splitter(Plan& plan, const Step& step, const Trace& trace)
      : plan_(plan),
        step_(step),
        layer_(std::get<Dense>(step.work)),
        unit_(layer_.rows == 1 ? 1 : layer_.inputs) {
    for (std::size_t i = 0; i < layer_.rows * layer_.inputs / unit_; ++i) {
      const bool is_late = trace.source(step.inputs[0], i * unit_, unit_) == Source::observation;
      places_.push_back({is_late, parts_[is_late].size()});
      parts_[is_late].push_back(i);
    }
  }

  bool is_worthwhile() const {
    return !parts_[1].empty() && parts_[0].size() * unit_ * layer_.outputs >= least_early_products;
  }

  void split() {
    const std::vector<BufferId> results = {add_part(false), add_part(true)};
    if (layer_.rows > 1) {
      Copy merged;
      for (const auto& [part, row] : places_) append(merged, part, row, layer_.outputs);
      add(std::move(merged), results, layer_.rows * layer_.outputs);
    } else {
      const BufferId sum = add(Map{Op::Add}, results, layer_.outputs);
      if (layer_.activation) add(*layer_.activation, {sum}, layer_.outputs);
    }
    plan_.buffers.pop_back();
    plan_.steps.back().output = step_.output;
  }

 private:
  static void append(Copy& copy, std::uint32_t input, std::size_t row, std::size_t size) {
    for (std::size_t i = 0; i < size; ++i)
      copy.append(input, static_cast<std::uint32_t>(row * size + i));
  }

  BufferId add(decltype(Step::work) work, std::vector<BufferId> inputs, std::size_t size) {
    const auto output = static_cast<BufferId>(plan_.buffers.size());
    plan_.buffers.push_back({size, {}});
    plan_.steps.push_back({std::move(work), std::move(inputs), output});
    return output;
  }

  BufferId add_part(bool is_late) {
    const std::vector<std::size_t>& chosen = parts_[is_late];
    Copy gathered;
    for (const std::size_t i : chosen) append(gathered, 0, i, unit_);
    const BufferId input = add(std::move(gathered), step_.inputs, chosen.size() * unit_);
    Dense part = layer_;
    if (layer_.rows > 1) {
      part.rows = chosen.size();
    } else {
      std::vector<float> weights;
      for (const std::size_t i : chosen) {
        const float* const row = layer_.weights->data() + i * layer_.outputs;
        weights.insert(weights.end(), row, row + layer_.outputs);
      }
      part.weights = std::make_shared<const std::vector<float>>(std::move(weights));
      part.inputs = chosen.size();
      part.activation.reset();
      if (is_late) part.bias.assign(layer_.outputs, 0);
    }
    const std::size_t size = part.rows * part.outputs;
    return add(std::move(part), {input}, size);
  }

  Plan& plan_;
  const Step& step_;
  const Dense& layer_;
  /// The elements that go to one part together.
  std::size_t unit_;
  /// The early units and the late ones; and for each unit, its part and its place there.
  std::vector<std::size_t> parts_[2];
  std::vector<std::pair<bool, std::size_t>> places_;
};

void split_layers(Plan& plan) {
  const Trace trace(plan);
  std::vector<Step> steps;
  steps.swap(plan.steps);
  std::map<const void*, std::size_t> users;
  for (const Step& step : steps) {
    if (const Dense* layer = std::get_if<Dense>(&step.work)) ++users[layer->weights.get()];
  }
  for (Step& step : steps) {
    // Parts of one row have weights of their own, which would no longer be shared.
    const Dense* layer = std::get_if<Dense>(&step.work);
    if (layer && (layer->rows > 1 || users[layer->weights.get()] == 1)) {
      if (Splitter splitter(plan, step, trace); splitter.is_worthwhile()) {
        splitter.split();
        continue;
      }
    }
    plan.steps.push_back(std::move(step));
  }
}

}  // namespace

void find_early_steps(Plan& plan) {
  if (plan.buffers[plan.state_in].size == 0) return;
  split_layers(plan);
  const Trace trace(plan);
  for (Step& step : plan.steps) {
    step.is_early = std::all_of(step.inputs.begin(), step.inputs.end(), [&](BufferId input) {
      return trace.source(input) != Source::observation;
    });
  }
}

}  // namespace td3::detail::plan
