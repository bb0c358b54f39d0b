// td3_train._update. It is private: _learn/native.py wraps it, and _update.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <mutex>

#include "runtime/float_mode.hpp"
#include "td3/policy.hpp"
#include "update.hpp"

namespace td3::learner {
namespace {

namespace py = pybind11;

using Floats = py::array_t<float, py::array::c_style>;
using AnyFloats = py::array_t<float, 0>;

void expect(bool condition, const char* otherwise) {
  if (!condition) throw py::value_error(otherwise);
}

const Kernels& choose_kernels(const std::string& wanted) {
  const std::vector<std::string> usable = instruction_sets();
  const std::string& name = wanted.empty() ? usable.front() : wanted;
  expect(std::count(usable.begin(), usable.end(), name), "this instruction set cannot run here");
  for (const Kernels* set : {TD3_KERNEL_SETS}) {
    if (name == set->name) return *set;
  }
  throw py::value_error("training lacks this instruction set");
}

/// The tensor's own memory, for one of `count` members that it stacks.
float* own_memory(const py::handle array, Size size, Size member = 0, Size count = 1) {
  if (array.is_none()) return nullptr;
  expect(Floats::check_(array), "a tensor is not contiguous float32");
  auto floats = py::reinterpret_borrow<Floats>(array);
  expect(static_cast<Size>(floats.size()) == size * count, "a tensor has the wrong size");
  return floats.mutable_data() + size * member;
}

/// From a td3_train._learn.native.Group.
Group read_group(const py::handle given, bool is_critic, bool standardizes = false) {
  static const std::map<std::string, Activation> activations = {{"relu", Activation::relu},
                                                                {"tanh", Activation::tanh},
                                                                {"elu", Activation::elu},
                                                                {"silu", Activation::silu}};
  const auto widths = given.attr("widths").cast<std::vector<Size>>();
  const auto tensors = given.attr("tensors").cast<std::vector<py::tuple>>();
  const auto count = given.attr("count").cast<Size>();
  expect(widths.size() > 1 && tensors.size() == 2 * (widths.size() - 1), "layers are missing");

  Group group{{}, given.attr("rate").cast<double>(), own_memory(given.attr("steps"), 1)};
  for (Size member = 0; member < count; ++member) {
    const auto parameter = [&](const py::tuple& tensor, Size size) {
      const auto part = [&](Size i) { return own_memory(tensor[i], size, member, count); };
      return Parameter{part(0), part(1), part(2), part(3)};
    };
    Network& network = group.members.emplace_back();
    network.hidden = activations.at(given.attr("activation").cast<std::string>());
    network.last = is_critic ? Activation::none : Activation::tanh;
    network.by_input = is_critic;
    network.standardizes = standardizes;
    for (Size i = 0; i + 1 < widths.size(); ++i) {
      network.layers.push_back({widths[i], widths[i + 1],
                                parameter(tensors[2 * i], widths[i] * widths[i + 1]),
                                parameter(tensors[2 * i + 1], widths[i + 1])});
    }
  }
  return group;
}

Strided read_rows(const AnyFloats& array, Size rows, Size columns) {
  const bool is_matrix = array.ndim() == 2;
  expect((is_matrix || array.ndim() == 1) && static_cast<Size>(array.shape(0)) == rows &&
             static_cast<Size>(array.size()) == rows * columns,
         "an array of the batch has the wrong shape");
  expect((columns == 1 || array.strides(1) == sizeof(float)) && array.strides(0) >= 0 &&
             array.strides(0) % py::ssize_t{sizeof(float)} == 0,
         "a row of the batch is not contiguous");
  return {array.data(), static_cast<Size>(array.strides(0)) / sizeof(float), 1};
}

class Executor {
 public:
  Executor(const py::object& config, const py::object& critics, const py::list& actors,
           const std::string& instruction_set)
      : owners_(py::make_tuple(critics, py::tuple(actors))),
        update_(choose_kernels(instruction_set), read_settings(config),
                read_group(critics, true, config.attr("critic_layer_norm").cast<bool>()),
                read_actors(actors)) {}

  py::tuple descend(const std::array<AnyFloats, 5>& columns, const AnyFloats& noise,
                    const std::vector<Size>& members, bool actors_turn, Size threads) {
    const Network& actor = update_.actor(0);
    const Size features = actor.layers.front().inputs, actions = actor.layers.back().outputs;
    const Size rows = static_cast<Size>(noise.size()) / actions;
    expect(rows > 0 && threads > 0, "there is no row, or no thread");
    expect(!members.empty() && members.back() < update_.critic_count() &&
               std::adjacent_find(members.begin(), members.end(), std::greater_equal()) ==
                   members.end(),
           "the members are not distinct critics in order");
    const Batch batch{rows,
                      read_rows(columns[0], rows, features),
                      read_rows(columns[1], rows, actions),
                      read_rows(columns[2], rows, 1),
                      read_rows(columns[3], rows, features),
                      read_rows(columns[4], rows, 1),
                      read_rows(noise, rows, actions)};
    const Losses losses = [&] {
      const py::gil_scoped_release released;
      const std::lock_guard lock(mutex_);
      return update_.run(batch, members, actors_turn, threads);
    }();
    return py::make_tuple(losses.critic, losses.q_value, losses.actors);
  }

  Floats act(Size which, const Floats& features) const {
    const Network& actor = update_.actor(which);
    expect(static_cast<Size>(features.size()) == actor.layers.front().inputs, "wrong size");
    Floats action(static_cast<py::ssize_t>(actor.layers.back().outputs));
    float* const to = action.mutable_data();
    const detail::FloatMode mode;
    evaluate(update_.kernels(), actor, features.data(), to);
    return action;
  }

 private:
  static Settings read_settings(const py::object& config) {
    const auto number = [&](const char* name) { return config.attr(name).cast<float>(); };
    const auto is = [&](const char* name, const char* value) {
      return config.attr(name).cast<std::string>() == value;
    };
    return {number("reward_scale"),
            number("target_noise"),
            number("target_noise_clip"),
            number("tau"),
            is("loss", "huber"),
            is("actor_objective", "min"),
            is("target_update", "every_update")};
  }

  static std::vector<Group> read_actors(const py::list& actors) {
    std::vector<Group> groups;
    for (const py::handle actor : actors) groups.push_back(read_group(actor, false));
    return groups;
  }

  py::tuple owners_;
  Update update_;
  std::mutex mutex_;
};

}  // namespace

PYBIND11_MODULE(_update, module) {
  py::class_<Executor>(module, "Executor")
      .def(py::init<const py::object&, const py::object&, const py::list&, const std::string&>())
      .def("descend", &Executor::descend)
      .def("act", &Executor::act);
}

}  // namespace td3::learner
