// Policies on a GPU, for Python. Their steps wait without the GIL, so that those of several threads
// can be joined.
#include <unistd.h>

#include "bindings.hpp"
#include "cuda/load.hpp"
#include "runtime/dynamic_batcher.hpp"

namespace td3::python {
namespace {

using namespace detail;

/// At exit, Python ends a daemon thread here by unwinding it, which a step does not allow.
void take_gil_back(PyThreadState* thread) noexcept {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    for (;;) pause();
  }
}

/// Any thread may call it, with or without the GIL.
class ReleasingEngine final : public Engine {
 public:
  explicit ReleasingEngine(std::unique_ptr<Engine> inner) : inner_(std::move(inner)) {}

  Status run(const float* observation, const float* state, float* action,
             float* next_state) noexcept override {
    PyThreadState* const thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    const Status status = inner_->run(observation, state, action, next_state);
    if (thread) take_gil_back(thread);
    if (!status.ok()) {
      const py::gil_scoped_acquire held;
      py::object raised = take_backend_exception();
      if (raised.is_none()) raised = py::handle(PyExc_RuntimeError)(inner_->failure());
      keep_backend_exception(raised);
    }
    return status;
  }

  std::string failure() const override {
    const py::gil_scoped_acquire held;
    return py::str(take_backend_exception());
  }

 private:
  std::unique_ptr<Engine> inner_;
};

class NativeOnGpu final : public Backend {
 public:
  explicit NativeOnGpu(const Policy& loaded) : policy(loaded) {}

  std::unique_ptr<Engine> make_engine() const override {
    return std::make_unique<ReleasingEngine>(backend_of(policy).make_engine());
  }
  const char* name() const noexcept override { return policy.backend(); }
  std::vector<std::string> layers() const override { return backend_of(policy).layers(); }
  bool run_batch(const Batch& batch) const override { return backend_of(policy).run_batch(batch); }

  Policy policy;
};

/// `run(observations, states, actions, next_states)` fills the last two, and keeps none of them.
/// It is only destroyed with the GIL held.
class PythonOnGpu final : public Backend {
 public:
  PythonOnGpu(const Contract& contract, py::object run)
      : batcher_(contract, capacity(contract),
                 [=](const Batch& batch) { call(run, contract, batch); }) {}

  std::unique_ptr<Engine> make_engine() const override {
    return std::make_unique<ReleasingEngine>(batcher_.make_engine());
  }
  const char* name() const noexcept override { return "python"; }

 private:
  static std::size_t capacity(const Contract& contract) {
    const std::size_t row = contract.observation_size + contract.state_size + contract.action_size;
    return std::clamp<std::size_t>((1 << 20) / row, 1, 256);
  }

  static void call(const py::object& run, const Contract& contract, const Batch& batch) {
    const py::gil_scoped_acquire held;
    const auto view = [&](const float* values, std::size_t size) {
      return Floats({batch.rows, size}, values, run);  // with a base, it makes no copy
    };
    try {
      run(view(batch.observations, contract.observation_size),
          view(batch.states, contract.state_size), view(batch.actions, contract.action_size),
          view(batch.next_states, contract.state_size));
    } catch (const py::error_already_set& error) {
      keep_backend_exception(error.value());  // so that Ctrl-C reaches this thread's caller
      throw Error(py::str(error.value()));
    }
  }

  mutable DynamicBatcher batcher_;
};

template <class Pointer>
Pointer at(std::uintptr_t address) {
  return reinterpret_cast<Pointer>(address);
}

}  // namespace

void bind_gpu(py::module_& module) {
  module.attr("has_cuda") = td3::cuda::is_built();
  module.def("gpu_count", td3::cuda::device_count);
  module.def(
      "load_on_gpu", [](const PolicyFile& file, int device, std::optional<double> tolerance) {
        const py::gil_scoped_release released;
        const Policy loaded = detail::cuda::load(file, {device, tolerance});
        std::optional<Rounding> rounding;
        if (tolerance) rounding = {*tolerance, loaded.check_error()};
        return make_policy(loaded.contract(), std::make_shared<NativeOnGpu>(loaded), rounding);
      });
  module.def("joining_policy", [](const Contract& contract, py::object run) {
    return make_policy(contract, std::make_shared<PythonOnGpu>(contract, std::move(run)));
  });
  module.def("run_on_gpu", [](const Policy& policy, std::size_t rows, std::uintptr_t observations,
                              std::uintptr_t states, std::uintptr_t actions,
                              std::uintptr_t next_states, std::uintptr_t stream) {
    const auto* wrapped = dynamic_cast<const NativeOnGpu*>(&backend_of(policy));
    td3::cuda::run(wrapped ? wrapped->policy : policy,
                   {rows, at<const float*>(observations), at<float*>(actions),
                    at<const float*>(states), at<float*>(next_states)},
                   at<td3::cuda::Stream>(stream));
  });
}

}  // namespace td3::python
