// The guard's rules under default options, for `td3 inspect` and the C header's generator.
#include "guard/rules.hpp"

#include "bindings.hpp"
#include "runtime/validator.hpp"

namespace td3::python {

void bind_rules(py::module_& module) {
  using namespace detail;
  py::class_<TiltRule>(module, "TiltRule")
      .def_readonly("elements", &TiltRule::elements)
      .def_readonly("radians", &TiltRule::radians)
      .def_readonly("least_cosine", &TiltRule::least_cosine);
  py::class_<FrozenRule>(module, "FrozenRule")
      .def_readonly("elements", &FrozenRule::elements)
      .def_readonly("calls", &FrozenRule::calls)
      .def_readonly("needs_motion", &FrozenRule::needs_motion);
  py::class_<JointSignal>(module, "JointSignal")
      .def_readonly("element", &JointSignal::element)
      .def_readonly("threshold", &JointSignal::threshold);
  py::class_<RunawayRule>(module, "RunawayRule")
      .def_readonly("centre", &RunawayRule::centre)
      .def_readonly("spread", &RunawayRule::spread)
      .def_readonly("range_low", &RunawayRule::range_low)
      .def_readonly("range_high", &RunawayRule::range_high)
      .def_readonly("reach", &RunawayRule::reach)
      .def_readonly("is_unstable", &RunawayRule::is_unstable);
  py::class_<Rules>(module, "Rules")
      .def(py::init([](const Contract& contract) { return Rules(contract, {contract, {}}); }))
      .def_readonly("safe_extras", &Rules::safe_extras)
      .def_readonly("safe_calls", &Rules::safe_calls)
      .def_readonly("rise_calls", &Rules::rise_calls)
      .def_readonly("pose_elements", &Rules::pose_elements)
      .def_readonly("limit_low", &Rules::limit_low)
      .def_readonly("limit_high", &Rules::limit_high)
      .def_readonly("target_low", &Rules::target_low)
      .def_readonly("target_high", &Rules::target_high)
      .def_readonly("tilts", &Rules::tilts)
      .def_readonly("frozen", &Rules::frozen)
      .def_readonly("joints", &Rules::joints)
      .def_readonly("runaway", &Rules::runaway);
  module.def("is_stiffness", [](std::string_view n) { return gain_named(n) == Gain::stiffness; });
  module.def("is_damping", [](std::string_view n) { return gain_named(n) == Gain::damping; });
  module.def("window_calls", [](const Contract& c) { return Interface(c, {}).window_calls; });
  module.def("unclipped_range", [](const Contract& c) { return Validator(c).unclipped(); });
}

}  // namespace td3::python
