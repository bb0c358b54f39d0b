#include "td3/realtime.hpp"

#include "bindings.hpp"

namespace td3::python {

void bind_realtime(py::module_& module) {
  module.def("lock_memory", lock_memory);
  module.def("set_priority", set_priority);
  module.def("set_affinity", set_affinity);
  py::class_<FixedRate>(module, "FixedRate")
      .def(py::init<double>())
      .def("wait", &FixedRate::wait, py::call_guard<py::gil_scoped_release>())
      .def("_jitter", [](const FixedRate& rate) {
        const Jitter j = rate.jitter();
        return py::make_tuple(j.cycles, j.missed, j.median, j.p99, j.max);
      });
}

}  // namespace td3::python
