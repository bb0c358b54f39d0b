// Policies for Python: the native one, and back ends written in Python behind the same checks.
#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <utility>

#include "bindings.hpp"
#include "runtime/batch.hpp"
#include "runtime/evaluator.hpp"
#include "runtime/native.hpp"
#include "runtime/policy_file.hpp"

namespace td3::python {
namespace {

using namespace detail;

// A raw pointer: a thread's destructors run without the GIL.
thread_local PyObject* backend_exception = nullptr;

/// `bind(observation, state, action, next_state)` gets four arrays that stay in place, and returns
/// a function that fills the last two from the first two.
class PythonEngine final : public Engine {
 public:
  PythonEngine(const py::object& bind, const Contract& contract)
      : observation_(zeros(contract.observation_size)),
        state_(zeros(contract.state_size)),
        action_(zeros(contract.action_size)),
        next_state_(zeros(contract.state_size)),
        run_(bind(observation_, state_, action_, next_state_)) {}

  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept override {
    std::copy_n(observation, observation_.size(), observation_.mutable_data());
    std::copy_n(state, state_.size(), state_.mutable_data());
    try {
      run_();
    } catch (const py::error_already_set& error) {
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      keep_backend_exception(error.value());
      return {Fault::backend_failed};
    }
    std::copy_n(action_.data(), action_.size(), action);
    std::copy_n(next_state_.data(), next_state_.size(), next_state);
    return {};
  }

  std::string failure() const override { return py::str(take_backend_exception()); }

 private:
  static Floats zeros(std::size_t size) {
    Floats array(static_cast<py::ssize_t>(size));
    std::fill_n(array.mutable_data(), size, 0.0f);
    return array;
  }

  Floats observation_, state_, action_, next_state_;
  py::object run_;
};

/// It and its engines are only used, and destroyed, with the GIL held.
class PythonBackend final : public Backend {
 public:
  PythonBackend(Contract contract, py::object bind)
      : contract_(std::move(contract)), bind_(std::move(bind)) {}

  std::unique_ptr<Engine> make_engine() const override {
    return std::make_unique<PythonEngine>(bind_, contract_);
  }
  const char* name() const noexcept override { return "python"; }

 private:
  Contract contract_;
  py::object bind_;
};

const NativeBackend* native(const Policy& policy) {
  return dynamic_cast<const NativeBackend*>(&backend_of(policy));
}

void expect_size(const Floats& array, std::size_t size) {
  if (static_cast<std::size_t>(array.size()) != size) throw py::value_error("wrong buffer size");
}

/// With `computed`, a back end has already written the outputs, and only the checks remain.
void run_batch(Batcher& batcher, const Floats& observations, const Floats& states, Floats& actions,
               Floats& next_states, bool computed) {
  const Policy& policy = batcher.policy();
  const std::size_t rows =
      static_cast<std::size_t>(observations.size()) / policy.observation_size();
  expect_size(observations, rows * policy.observation_size());
  expect_size(states, rows * policy.state_size());
  expect_size(actions, rows * policy.action_size());
  expect_size(next_states, rows * policy.state_size());
  const Batch batch{observations.data(), states.data(), actions.mutable_data(),
                    next_states.mutable_data(), rows};
  std::optional<py::gil_scoped_release> released;
  if (!is_in_python(policy)) released.emplace();
  computed ? batcher.validate(batch) : batcher.run(batch);
}

/// A request is the observation and then the state; a reply, the action and then the next state.
Status answer(Evaluator& evaluator, const Floats& request, Floats& reply) {
  const Policy& policy = evaluator.policy();
  expect_size(request, policy.observation_size() + policy.state_size());
  expect_size(reply, policy.action_size() + policy.state_size());
  return evaluator.run(request.data(), request.data() + policy.observation_size(),
                       reply.mutable_data(), reply.mutable_data() + policy.action_size());
}

/// With `probe`, the native plan finds the kind of its memory, as loading would.
Contract contract_of(const PolicyFile& file, std::size_t action_size, bool probe) {
  Contract contract = file.contract(action_size);
  if (!probe || contract.state_size == 0) return contract;
  try {
    contract.memory_kind = file.load_native({}).contract().memory_kind;
  } catch (const Unsupported&) {
    // The default suits any memory.
  }
  return contract;
}

}  // namespace

bool is_in_python(const Policy& policy) {
  return dynamic_cast<const PythonBackend*>(&backend_of(policy));
}

py::object take_backend_exception() {
  PyObject* exception = std::exchange(backend_exception, nullptr);
  return exception ? py::reinterpret_steal<py::object>(exception) : py::none();
}

void keep_backend_exception(py::handle exception) {
  Py_XSETREF(backend_exception, exception.inc_ref().ptr());
}

void bind_policy(py::module_& module) {
  module.def("instruction_sets", instruction_sets);
  module.def("take_backend_exception", take_backend_exception);
  module.def("read_file",
             [](const std::filesystem::path& path) { return py::bytes(onnx::read_file(path)); });

  py::class_<onnx::Port>(module, "Port")
      .def_readonly("name", &onnx::Port::name)
      .def_readonly("shape", &onnx::Port::shape)
      .def_property_readonly("type",
                             [](const onnx::Port& port) { return onnx::type_name(port.type); });

  py::class_<onnx::Signature>(module, "Signature")
      .def_readonly("observation", &onnx::Signature::observation)
      .def_readonly("action", &onnx::Signature::action)
      .def_readonly("state_in", &onnx::Signature::state_in)
      .def_readonly("state_out", &onnx::Signature::state_out)
      .def_readonly("batched", &onnx::Signature::batched);

  py::class_<Policy>(module, "Policy")
      .def(py::init([](const Contract& contract, py::object bind) {
        return make_policy(contract, std::make_shared<PythonBackend>(contract, std::move(bind)));
      }))
      .def_property_readonly("contract", &Policy::contract)
      .def_property_readonly("instruction_set",
                             [](const Policy& policy) {
                               return native(policy) ? native(policy)->instruction_set() : nullptr;
                             })
      .def_property_readonly("layers",
                             [](const Policy& policy) { return backend_of(policy).layers(); })
      .def_property_readonly("check_error", &Policy::check_error);

  py::class_<Batcher>(module, "Batcher")
      .def(py::init<const Policy&, std::size_t>())
      .def("run", run_batch, py::arg("observations"), py::arg("states"),
           py::arg("actions").noconvert(), py::arg("next_states").noconvert(), py::arg("computed"));

  module.def("try_plan", [](std::string_view bytes) {
    onnx::Model model = onnx::parse(bytes);
    model.metadata.emplace();  // stands in for the contract that a graph with state needs
    plan::make_plan(model, onnx::read_signature(model));
  });
  py::class_<PolicyFile>(module, "PolicyFile")
      .def(py::init([](std::string_view bytes) {
        const py::gil_scoped_release released;  // a control loop may be running in another thread
        return PolicyFile(bytes);
      }))
      .def_property_readonly("signature", &PolicyFile::signature)
      .def("contract", contract_of, py::arg("action_size"), py::arg("probe") = true)
      .def(
          "plan",
          [](const PolicyFile& file, std::optional<double> int8_tolerance) {
            if (!int8_tolerance) return plan_as_dict(file.make_plan());
            return plan_as_dict(file.plan_for({"", false, {}, int8_tolerance}).plan);
          },
          py::arg("int8_tolerance") = py::none())
      .def("load_native",
           [](const PolicyFile& file, std::string instruction_set,
              std::optional<double> float16_tolerance, std::optional<double> int8_tolerance) {
             const py::gil_scoped_release released;
             return file.load_native(
                 {std::move(instruction_set), false, float16_tolerance, int8_tolerance});
           });

  py::class_<Evaluator>(module, "Evaluator")
      .def(py::init<const Policy&>())
      .def("answer", answer, py::arg("request").noconvert(), py::arg("reply").noconvert());
}

}  // namespace td3::python
