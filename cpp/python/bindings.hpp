#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "td3/policy.hpp"

namespace td3::detail::plan {
struct Plan;
}

namespace td3::python {

namespace py = pybind11;

using Floats = py::array_t<float, py::array::c_style>;

void bind_channels(py::module_& module);
void bind_contract(py::module_& module);
void bind_gpu(py::module_& module);
void bind_policy(py::module_& module);
void bind_realtime(py::module_& module);
void bind_remote(py::module_& module);
void bind_rules(py::module_& module);
void bind_runner(py::module_& module);
void bind_server(py::module_& module);

/// Whether its engines need the GIL.
bool is_in_python(const Policy& policy);

/// For the C header's generator.
py::dict plan_as_dict(const detail::plan::Plan& plan);

/// A step cannot throw, so what a Python back end raised in one waits here, per thread.
/// Returns that exception, or None, and forgets it.
py::object take_backend_exception();
void keep_backend_exception(py::handle exception);

}  // namespace td3::python
