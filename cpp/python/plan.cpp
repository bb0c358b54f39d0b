// A plan as plain Python values. The keys are the names of its fields.
#include "plan/plan.hpp"

#include "bindings.hpp"
#include "weights/formats.hpp"

namespace td3::python {
namespace {

using namespace detail::plan;
using namespace py::literals;

Floats array(const std::vector<float>& values) {
  return Floats(static_cast<py::ssize_t>(values.size()), values.data());
}

py::dict fields(const Map& map) {
  const OpInfo& info = op_table[static_cast<std::size_t>(map.op)];
  return py::dict("kind"_a = "map", "name"_a = info.name, "expression"_a = info.expression,
                  "a"_a = map.a, "b"_a = map.b);
}

py::dict fields(const Dense& dense) {
  return py::dict(
      "kind"_a = "dense", "rows"_a = dense.rows, "weights"_a = array(*dense.weights),
      "bias"_a = array(dense.bias), "format"_a = detail::weights::info(dense.format).name,
      "scales"_a = array(dense.scales),
      "activation"_a = dense.activation ? py::object(fields(*dense.activation)) : py::none());
}

py::dict fields(const Copy& copy) {
  py::list runs;
  for (const Copy::Run& r : copy.runs)
    runs.append(py::make_tuple(r.input, r.offset, r.size, r.stride));
  return py::dict("kind"_a = "copy", "runs"_a = runs);
}

py::dict fields(const Product& p) {
  return py::dict("kind"_a = "product", "batches"_a = p.batches, "rows"_a = p.rows,
                  "inner"_a = p.inner, "columns"_a = p.columns);
}

py::dict fields(const Reduce& reduce) {
  return py::dict("kind"_a = "reduce",
                  "reduction"_a = reduction_names[static_cast<std::size_t>(reduce.kind)],
                  "size"_a = reduce.size);
}

py::dict fields(const Normalize& norm) {
  return py::dict("kind"_a = "normalize", "size"_a = norm.size, "epsilon"_a = norm.epsilon);
}

py::dict fields(const Lookup& lookup) {
  return py::dict("kind"_a = "lookup", "rows"_a = lookup.rows, "size"_a = lookup.size);
}

}  // namespace

py::dict plan_as_dict(const Plan& plan) {
  py::list sizes, constants, steps;
  for (const Buffer& buffer : plan.buffers) {
    sizes.append(buffer.size);
    constants.append(array(buffer.constant));
  }
  for (const Step& step : plan.steps) {
    const py::dict work = std::visit([](const auto& each) { return fields(each); }, step.work);
    steps.append(py::dict(**work, "inputs"_a = step.inputs, "output"_a = step.output));
  }
  return py::dict("sizes"_a = sizes, "constants"_a = constants, "steps"_a = steps,
                  "observation"_a = plan.observation, "state_in"_a = plan.state_in,
                  "action"_a = plan.action, "state_out"_a = plan.state_out);
}

}  // namespace td3::python
