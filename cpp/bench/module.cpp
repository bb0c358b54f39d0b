// The timing loop for the C++ contestants, and td3 as one of them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <td3/realtime.hpp>
#include <td3/runner.hpp>

#include "contestant.hpp"

namespace bench {
namespace {

namespace py = pybind11;

class Td3 final : public Contestant {
 public:
  explicit Td3(const td3::Policy& policy) : runner_(policy) { action.resize(policy.action_size()); }

  void prepare() override { runner_.prepare(); }
  void give(const float* observation) override {
    std::copy_n(observation, observation_.size(), observation_.begin());
  }
  void step(const float*) override {
    const td3::Status status = runner_.step(observation_, action);
    if (!status.ok()) throw td3::Error(td3::to_string(status.fault));
  }

 private:
  td3::Runner runner_;
  td3::Span<float> observation_ = runner_.observation();
};

class Nothing final : public Contestant {
  void step(const float*) override {}
};

/// Writes to twice as much memory as the last cache holds.
void evict_caches() {
  static std::vector<char> memory(2 * std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 32L << 20));
  for (std::size_t i = 0; i < memory.size(); i += 64) ++static_cast<volatile char&>(memory[i]);
}

using Rows = py::array_t<float, py::array::c_style>;
using Times = std::vector<std::int64_t>;

template <class Work>
std::int64_t nanoseconds(Work work) {
  using Clock = std::chrono::steady_clock;
  (void)Clock::now();  // so that the clock's own code is in the cache
  const Clock::time_point start = Clock::now();
  work();
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

/// For a step on each row. `before` is called ahead of each.
template <class Before>
Times time_steps(Contestant& contestant, const Rows& rows, Before before) {
  Times times(static_cast<std::size_t>(rows.shape(0)));
  std::vector<float> observation(static_cast<std::size_t>(rows.shape(1)));
  for (std::size_t i = 0; i < times.size(); ++i) {
    before();
    std::copy_n(rows.data(i), observation.size(), observation.data());
    contestant.give(observation.data());
    times[i] = nanoseconds([&] { contestant.step(observation.data()); });
  }
  return times;
}

enum class Timed { step, prepared_step, prepare };

/// A contestant in a control loop.
struct Paced {
  Times time(const Rows& rows, const py::object&) {
    Times preparing;
    const Times stepping = time_steps(contestant, rows, [&] {
      timed == Timed::prepared_step ? rate.wait(contestant) : rate.wait();
      if (timed == Timed::prepare) preparing.push_back(nanoseconds([&] { contestant.prepare(); }));
    });
    return timed == Timed::prepare ? preparing : stepping;
  }

  Contestant& contestant;
  td3::FixedRate rate;
  Timed timed;
};

Layer layer(const py::array_t<float, py::array::c_style>& weights, std::vector<float> bias,
            Activation activation) {
  return {static_cast<std::size_t>(weights.shape(1)),
          bias.size(),
          {weights.data(), weights.data() + weights.size()},
          std::move(bias),
          activation};
}

std::unique_ptr<Contestant> ours(const std::string& path, const std::string& instruction_set,
                                 std::optional<double> float16, std::optional<double> int8) {
  return std::make_unique<Td3>(td3::Policy::load(path, {instruction_set, false, float16, int8}));
}

}  // namespace

PYBIND11_MODULE(_contestants, module) {
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("elu", Activation::elu)
      .value("tanh", Activation::tanh);
  py::class_<Layer>(module, "Layer").def(py::init(&layer));
  py::class_<Contestant>(module, "Contestant")
      .def("time",
           [](Contestant& self, const Rows& rows, const py::object& before) {
             return time_steps(self, rows, [&] { before.is_none() || before(); });
           })
      .def_readonly("action", &Contestant::action);
  py::enum_<Timed>(module, "Timed")
      .value("step", Timed::step)
      .value("prepared_step", Timed::prepared_step)
      .value("prepare", Timed::prepare);
  py::class_<Paced>(module, "Paced")
      .def(py::init([](Contestant& contestant, double period, Timed timed) {
             return Paced{contestant, td3::FixedRate(period), timed};
           }),
           py::keep_alive<1, 2>())
      .def("time", &Paced::time);
  module.def("td3", ours, py::arg("path"), py::arg("instruction_set") = "",
             py::arg("float16_tolerance") = py::none(), py::arg("int8_tolerance") = py::none());
  module.def("l2_bytes", [] { return sysconf(_SC_LEVEL2_CACHE_SIZE); });
  module.def("onnxruntime", onnxruntime);
  module.def("eigen", eigen);
  module.def("read_once", read_once);
  module.def("nothing",
             []() -> std::unique_ptr<Contestant> { return std::make_unique<Nothing>(); });
  module.def("evict_caches", evict_caches);
}

}  // namespace bench
