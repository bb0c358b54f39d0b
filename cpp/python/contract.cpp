#include "runtime/contract.hpp"

#include "bindings.hpp"
#include "onnx/checksum.hpp"

namespace td3::python {
namespace {

/// A fresh array that refuses writes: changing it would not change the policy.
template <class Number>
py::array frozen(const std::vector<Number>& values, std::size_t width = 0) {
  const auto size = static_cast<py::ssize_t>(values.size()), row = static_cast<py::ssize_t>(width);
  py::array array = width ? py::array_t<Number>({size / row, row}, values.data())
                          : py::array_t<Number>(size, values.data());
  array.attr("setflags")(py::arg("write") = false);
  return array;
}

template <class Number>
auto array_of(std::vector<Number> Contract::* member) {
  return [member](const Contract& contract) { return frozen(contract.*member); };
}

auto names_of(std::vector<std::string> Contract::* member) {
  return [member](const Contract& contract) -> py::object {
    return (contract.*member).empty() ? py::none() : py::cast(contract.*member);
  };
}

py::dict terms(const Contract& contract) {
  py::dict slices;
  for (const Term& term : contract.observation_terms) {
    slices[py::str(term.name)] =
        py::slice(py::int_(term.offset), py::int_(term.offset + term.size), py::none());
  }
  return slices;
}

auto arrays_of(Extras Contract::* member) {
  return [member](const Contract& contract) {
    py::dict arrays;
    for (const auto& [name, values] : contract.*member) arrays[py::str(name)] = frozen(values);
    return arrays;
  };
}

py::dict term_kinds(const Contract& contract) {
  py::dict kinds;
  for (const Term& term : contract.observation_terms) {
    if (term.kind != TermKind::unknown) kinds[py::str(term.name)] = to_string(term.kind);
  }
  return kinds;
}

auto by_term(std::optional<double> Term::* member) {
  return [member](const Contract& contract) {
    py::dict numbers;
    for (const Term& term : contract.observation_terms) {
      if (term.*member) numbers[py::str(term.name)] = *(term.*member);
    }
    return numbers;
  };
}

py::list action_kinds(const Contract& contract) {
  py::list kinds;
  for (const ActionKind kind : contract.action_kinds) kinds.append(to_string(kind));
  return kinds;
}

py::dict source(const Contract& contract) {
  const std::string prefix = "td3.source.";
  py::dict entries;
  for (const auto& [key, value] : contract.metadata) {
    if (key.rfind(prefix, 0) == 0) entries[py::str(key.substr(prefix.size()))] = value;
  }
  return entries;
}

}  // namespace

void bind_contract(py::module_& module) {
  using namespace detail;
  py::class_<Contract>(module, "Contract", "What a policy file says about its inputs and outputs.")
      .def_readonly("observation_size", &Contract::observation_size)
      .def_readonly("action_size", &Contract::action_size)
      .def_readonly("state_size", &Contract::state_size)
      .def_readonly("period", &Contract::period)
      .def_readonly("sealed", &Contract::sealed)
      .def_readonly("metadata", &Contract::metadata)
      .def_property_readonly("checksum",
                             [](const Contract& c) { return onnx::checksum_text(c.checksum); })
      .def_property_readonly("observation_names", names_of(&Contract::observation_names))
      .def_property_readonly("action_names", names_of(&Contract::action_names))
      .def_property_readonly("observation_terms", terms)
      .def_property_readonly("observation_low", array_of(&Contract::observation_low))
      .def_property_readonly("observation_high", array_of(&Contract::observation_high))
      .def_property_readonly("observation_warning_low",
                             array_of(&Contract::observation_warning_low))
      .def_property_readonly("observation_warning_high",
                             array_of(&Contract::observation_warning_high))
      .def_property_readonly("observation_space_low", array_of(&Contract::observation_space_low))
      .def_property_readonly("observation_space_high", array_of(&Contract::observation_space_high))
      .def_property_readonly("action_low", array_of(&Contract::action_low))
      .def_property_readonly("action_high", array_of(&Contract::action_high))
      .def_property_readonly("safe_action", array_of(&Contract::safe_action))
      .def_property_readonly("extras", arrays_of(&Contract::extras))
      .def_property_readonly("observation_kinds", term_kinds)
      .def_property_readonly("action_kinds", action_kinds)
      .def_property_readonly("is_legged", &Contract::is_legged)
      .def_property_readonly("_memory_kind",
                             [](const Contract& c) { return to_string(c.memory_kind); })
      .def_property_readonly("observation_limit_low", array_of(&Contract::observation_limit_low))
      .def_property_readonly("observation_limit_high", array_of(&Contract::observation_limit_high))
      .def_property_readonly("quaternions",
                             [](const Contract& c) {
                               py::dict orders;
                               for (const Term& term : c.observation_terms) {
                                 if (term.quaternion != Quaternion::none)
                                   orders[py::str(term.name)] = to_string(term.quaternion);
                               }
                               return orders;
                             })
      .def_property_readonly("max_tilt", by_term(&Term::max_tilt))
      .def_property_readonly("frozen_after", by_term(&Term::frozen_after))
      .def_readonly("safe_time", &Contract::safe_time)
      .def_property_readonly("safe_extras", arrays_of(&Contract::safe_extras))
      .def_property_readonly("tolerance", array_of(&Contract::tolerance))
      .def_property_readonly(
          "check_observations",
          [](const Contract& c) { return frozen(c.check_observations, c.observation_size); })
      .def_property_readonly(
          "check_actions", [](const Contract& c) { return frozen(c.check_actions, c.action_size); })
      .def_property_readonly("source", source)
      .def(py::pickle([](const Contract& c) { return c.metadata; },
                      [](const Metadata& metadata) { return read_contract(metadata); }));

  module.attr("format_version") = format_version;
  module.def("read_contract", read_contract);
  module.def("read_sealed_contract", read_sealed_contract);
  module.def("canonical_form", [](std::string_view model) {
    return py::bytes(onnx::canonical_form(onnx::parse(model)));
  });
  module.def("checksum", [](std::string_view graph, const Metadata& metadata) {
    return onnx::checksum_text(onnx::checksum(graph, metadata));
  });
}

}  // namespace td3::python
