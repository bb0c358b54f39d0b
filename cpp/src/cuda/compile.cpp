#include "cuda/compile.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "td3/error.hpp"
#include "weights/formats.hpp"

namespace td3::detail::cuda {
namespace {

using plan::BufferId;

// With these, no index of a kernel overflows.
constexpr std::size_t most_constants = std::size_t{1} << 30, largest_tile = std::size_t{1} << 26;
// A warp's worth of threads for one item, each with a few elements at least.
constexpr Count most_splits = 32, least_share = 4;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

Count counted(std::size_t size, std::size_t limit = most_constants) {
  if (size > limit) throw Unsupported("the graph is too large for the native back end on a GPU");
  return static_cast<Count>(size);
}

/// The tile's elements. A buffer that no later step reads gives its room back.
class Room {
 public:
  Place take(std::size_t size) {
    std::size_t start = 0;
    for (const auto& [taken, length] : taken_) {
      if (taken - start >= size) break;
      start = taken + length;
    }
    if (size) taken_[start] = size;
    needed_ = std::max(needed_, counted(start + size, largest_tile));
    return static_cast<Place>(start);
  }
  void give_back(Place place) { taken_.erase(place); }
  Count needed() const { return needed_; }

 private:
  std::map<std::size_t, std::size_t> taken_;
  Count needed_ = 0;
};

class Compiler {
 public:
  explicit Compiler(const plan::Plan& plan) : plan_(plan), places_(plan.buffers.size()) {}

  Program run(const Contract& contract) {
    std::vector<std::size_t> last_read(plan_.buffers.size());
    for (std::size_t i = 0; i < plan_.steps.size(); ++i) {
      for (const BufferId input : plan_.steps[i].inputs) last_read[input] = i;
    }
    last_read[plan_.action] = last_read[plan_.state_out] = plan_.steps.size();
    for (BufferId id = 0; id < places_.size(); ++id) {
      const std::vector<float>& values = plan_.buffers[id].constant;
      if (!values.empty()) places_[id] = constant_bit | store(values, values.size());
    }
    for (const BufferId input : {plan_.observation, plan_.state_in}) place(input);

    for (std::size_t i = 0; i < plan_.steps.size(); ++i) {
      const plan::Step& step = plan_.steps[i];
      place(step.output);
      std::visit([&](const auto& work) { add(work, step, begin(step)); }, step.work);
      for (const BufferId input : step.inputs) {
        if (last_read[input] == i && plan_.buffers[input].size) room_.give_back(places_[input]);
      }
    }

    Arguments& arguments = program_.arguments;
    arguments.observation = port(plan_.observation);
    arguments.state_in = port(plan_.state_in);
    arguments.action = port(plan_.action);
    arguments.state_out = port(plan_.state_out);
    arguments.tile_size = room_.needed();
    std::vector<float> bounds = contract.action_low;
    bounds.insert(bounds.end(), contract.action_high.begin(), contract.action_high.end());
    arguments.bounds = store(bounds, bounds.size());
    return std::move(program_);
  }

 private:
  void place(BufferId id) { places_[id] = room_.take(plan_.buffers[id].size); }
  Port port(BufferId id) const { return {places_[id], counted(plan_.buffers[id].size)}; }

  /// Pads the values with zeros to `size`. Each starts on a cache line of 128 bytes.
  Count store(const std::vector<float>& values, std::size_t size) {
    std::vector<float>& constants = program_.constants;
    const Count start = counted(round_up(constants.size(), 32));
    constants.resize(counted(start + size));
    std::copy(values.begin(), values.end(), constants.begin() + start);
    return start;
  }

  /// As [input][output], with the outputs padded to whole threads' worth.
  Count store_weights(const plan::Dense& dense, std::size_t width) {
    const auto [entry, is_new] = weights_.try_emplace({dense.weights.get(), dense.inputs});
    if (!is_new) return entry->second;
    kernels::DenseLayer layer{};
    layer.inputs = dense.inputs;
    layer.width = layer.panel = width;
    const weights::FormatInfo& format = weights::info(dense.format);
    entry->second = store({}, format.packed_size(layer));
    format.pack(dense, layer, program_.constants.data() + entry->second);
    return entry->second;
  }

  /// With an item for each element of the output. An input that it lacks repeats the first.
  Instruction begin(const plan::Step& step) const {
    Instruction result{};
    result.output = places_[step.output];
    for (std::size_t i = 0; i < 3 && !step.inputs.empty(); ++i) {
      result.inputs[i] = places_[step.inputs[i < step.inputs.size() ? i : 0]];
    }
    result.items = counted(plan_.buffers[step.output].size);
    result.splits = result.tall = 1;
    return result;
  }

  void emit(Kind kind, Instruction instruction) {
    instruction.kind = kind;
    if (instruction.items) program_.instructions.push_back(instruction);
  }

  void add(const plan::Map& map, const plan::Step&, Instruction to) {
    to.op = map.op;
    to.a = map.a;
    to.b = map.b;
    emit(Kind::map, to);
  }

  void add(const plan::Dense& dense, const plan::Step& step, Instruction to) {
    if (to.inputs[0] & constant_bit) throw Unsupported("a dense layer has a constant input");
    Instruction activation = to;
    const std::size_t width = round_up(dense.outputs, columns_per_thread);
    to.items = counted(dense.rows * width / columns_per_thread);
    to.inner = counted(dense.inputs);
    to.columns = counted(dense.outputs);
    to.table = store_weights(dense, width);
    to.bias = store(dense.bias, width);
    to.format = dense.format;
    to.relu = dense.activation && dense.activation->op == plan::Op::Relu;
    program_.products += dense.rows * dense.inputs * dense.outputs;
    emit(Kind::dense, to);
    if (!dense.activation || to.relu) return;
    std::fill_n(activation.inputs, 3, to.output);
    add(*dense.activation, step, activation);
  }

  void add(const plan::Copy& copy, const plan::Step& step, Instruction to) {
    to.table = counted(program_.sources.size());
    copy.for_each([&](std::uint32_t input, std::uint32_t offset) {
      program_.sources.push_back(places_[step.inputs[input]] + offset);
    });
    emit(Kind::copy, to);
  }

  void add(const plan::Product& product, const plan::Step&, Instruction to) {
    to.rows = counted(product.rows);
    to.inner = counted(product.inner);
    to.columns = counted(product.columns);
    program_.products += to.items * product.inner;
    emit(Kind::product, to);
  }

  void add(const plan::Reduce& reduce, const plan::Step&, Instruction to) {
    to.reduction = reduce.kind;
    to.inner = counted(reduce.size);
    emit(Kind::reduce, to);
  }

  void add(const plan::Normalize& normalize, const plan::Step&, Instruction to) {
    to.reduction = plan::Reduction::mean;
    to.inner = counted(normalize.size);
    to.items /= std::max<Count>(to.inner, 1);
    to.a = normalize.epsilon;
    emit(Kind::normalize, to);
  }

  void add(const plan::Lookup& lookup, const plan::Step&, Instruction to) {
    to.rows = counted(lookup.rows);
    to.columns = counted(lookup.size);
    emit(Kind::lookup, to);
  }

  const plan::Plan& plan_;
  std::vector<Place> places_;
  Room room_;
  /// The steps of a recurrent layer share their weights.
  std::map<std::pair<const void*, std::size_t>, Count> weights_;
  Program program_;
};

}  // namespace

Program compile(const plan::Plan& plan, const Contract& contract) {
  return Compiler(plan).run(contract);
}

Instruction divide(Instruction step, Count rows, Count threads) {
  step.items *= rows;
  if (step.kind == Kind::dense) {
    // More rows in a thread read fewer weights, as long as most threads still have work.
    while (step.tall < std::min<Count>(rows, 8) && step.items > threads) {
      step.tall *= 2;
      step.items /= 2;
    }
  }
  const bool can_split =
      step.kind == Kind::dense || step.kind == Kind::reduce || step.kind == Kind::normalize;
  while (can_split && step.tall == 1 && step.splits < most_splits &&
         step.items <= threads / (2 * step.splits) && 2 * step.splits * least_share <= step.inner) {
    step.splits *= 2;
  }
  return step;
}

}  // namespace td3::detail::cuda
