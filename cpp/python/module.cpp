// td3_serve._core. It is private: td3_serve wraps it, and _core.pyi describes it.
#include "bindings.hpp"
#include "limits.hpp"
#include "plan/plan.hpp"
#include "td3/error.hpp"

PYBIND11_MODULE(_core, module) {
  using namespace td3::python;
  const auto& error = py::register_exception<td3::Error>(module, "Error");
  py::register_exception<td3::Unsupported>(module, "Unsupported", error.ptr());
  module.attr("max_file_bytes") = td3::detail::limits::file_bytes;
  module.attr("max_elements") = td3::detail::limits::computed_elements;
  module.def("native_operators", td3::detail::plan::operator_names);
  bind_contract(module);
  bind_rules(module);
  bind_runner(module);
  bind_policy(module);
  bind_gpu(module);
  bind_realtime(module);
  bind_channels(module);
  bind_remote(module);
  bind_server(module);
}
