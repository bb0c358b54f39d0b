#include "td3/realtime.hpp"

#include "bindings.hpp"

namespace td3::python {
namespace {

/// A Runner or a Client. The thread takes the GIL back only once, as each time may mean a wait.
struct Prepared {
  py::handle runner;
  std::optional<py::gil_scoped_release> released{std::in_place};

  void prepare() {
    released.reset();
    runner.attr("prepare")();
  }
};

std::uint64_t wait(FixedRate& rate, py::handle runner) {
  Prepared prepared{runner};
  return runner.is_none() ? rate.wait() : rate.wait(prepared);
}

}  // namespace

void bind_realtime(py::module_& module) {
  module.def("lock_memory", lock_memory);
  module.def("set_priority", set_priority);
  module.def("set_affinity", set_affinity);
  py::class_<FixedRate>(module, "FixedRate")
      .def(py::init<double>())
      .def("wait", wait, py::arg("runner") = py::none())
      .def("_jitter", [](const FixedRate& rate) {
        const Jitter j = rate.jitter();
        return py::make_tuple(j.cycles, j.missed, j.median, j.p99, j.max);
      });
}

}  // namespace td3::python
