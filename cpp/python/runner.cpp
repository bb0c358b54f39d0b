// The runner for Python. td3_serve.Runner derives from it, and handles whatever is not the fast
// case: `_as_observation` converts other inputs, and `_on_fault` raises.
#include "td3/runner.hpp"

#include <pybind11/native_enum.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>

#include "bindings.hpp"
#include "guard/interface.hpp"
#include "remote.hpp"
#include "td3/recorder.hpp"
#include "text.hpp"

namespace td3::python {
namespace {

struct PythonRunner {
  PythonRunner(const Policy& policy, const RunnerOptions& options)
      : runner(policy, options),
        action(policy.action_size()),
        rehearsal(static_cast<py::ssize_t>(policy.observation_size())),
        needs_age(options.max_age) {}

  /// A Python back end, or a client, lets other threads in while it works.
  void expect_idle() const {
    if (stepping) throw std::runtime_error("a step is in progress: use one Runner per thread");
  }

  Runner runner;
  std::vector<float> action;
  /// A step on this very array only prepares, so that Python's side of a step is rehearsed too.
  Floats rehearsal;
  bool needs_age;
  /// Only a client has one.
  std::shared_ptr<Remote> remote;
  bool stepping = false;
  /// In a forked process, while the runner has a recorder whose thread stayed with the parent.
  bool recorder_is_lost = false;
  /// Until the first step or pose, if a limit or a blend would start from a guess.
  bool lacks_pose = false;
};

class Stepping {
 public:
  explicit Stepping(PythonRunner& wrapped) : flag_(wrapped.stepping) {
    wrapped.expect_idle();
    flag_ = true;
  }
  ~Stepping() { flag_ = false; }

 private:
  bool& flag_;
};

/// The array's elements, if it is aligned, contiguous float32 of this size.
float* direct(py::handle object, std::size_t size, int more_flags = 0) {
  if (!Floats::check_(object)) return nullptr;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const int flags = py::detail::npy_api::NPY_ARRAY_ALIGNED_ | more_flags;
  if (static_cast<std::size_t>(array.size()) != size || (array.flags() & flags) != flags)
    return nullptr;
  return static_cast<float*>(const_cast<void*>(array.data()));
}

/// `converted` keeps a converted observation alive.
Span<const float> read_observation(py::handle self, PythonRunner& wrapped, py::handle observation,
                                   py::object& converted) {
  const bool is_real = !observation.is(wrapped.rehearsal);
  if (wrapped.recorder_is_lost && is_real) self.attr("_on_lost_recorder")();
  if (wrapped.lacks_pose && is_real) {
    wrapped.lacks_pose = false;
    self.attr("_on_missing_pose")();
  }
  const std::size_t size = wrapped.runner.observation().size();
  // A masked array is an ndarray too, and its data alone is not what it means.
  const bool plain = Py_TYPE(observation.ptr()) == py::detail::npy_api::get().PyArray_Type_;
  const float* values = plain ? direct(observation, size) : nullptr;
  if (!values) values = direct(converted = self.attr("_as_observation")(observation), size);
  if (!values) throw py::value_error("the observation cannot be read as float32");
  return {values, size};
}

double read_age(const PythonRunner& wrapped, py::handle age) {
  if (!age || age.is_none()) {
    if (wrapped.needs_age)
      throw py::value_error(
          "max_age is set, so give each observation its age: step(obs, age=SECONDS)");
    return no_age;
  }
  const double seconds = PyFloat_AsDouble(age.ptr());
  if (seconds == -1.0 && PyErr_Occurred()) throw py::error_already_set();
  return seconds;
}

/// `work` fills the wrapped action, and gives its status.
template <class Work>
py::object deliver(py::handle self, PythonRunner& wrapped, py::handle out, Work work) {
  py::object result = out && !out.is_none()
                          ? py::reinterpret_borrow<py::object>(out)
                          : Floats(static_cast<py::ssize_t>(wrapped.action.size()));
  float* action = direct(result, wrapped.action.size(), py::detail::npy_api::NPY_ARRAY_WRITEABLE_);
  if (!action) {
    throw py::value_error(detail::join("out must be a writable, contiguous float32 array of ",
                                       wrapped.action.size(), " elements"));
  }
  const Stepping stepping(wrapped);
  if (!work().ok()) self.attr("_on_fault")(take_backend_exception());
  std::copy(wrapped.action.begin(), wrapped.action.end(), action);
  return result;
}

py::object step(py::handle self, py::handle observation, py::handle out, py::handle given_age) {
  PythonRunner& wrapped = self.cast<PythonRunner&>();
  const double age = read_age(wrapped, given_age);
  py::object converted;
  const Span<const float> values = read_observation(self, wrapped, observation, converted);
  return deliver(self, wrapped, out, [&] {
    if (observation.is(wrapped.rehearsal)) {
      wrapped.remote ? wrapped.remote->prepare() : wrapped.runner.prepare();
      return Status{};
    }
    if (!wrapped.remote) return wrapped.runner.step(values, wrapped.action, age);
    wrapped.remote->begin(wrapped.runner, values, age);
    return wrapped.remote->finish(self, wrapped.runner, wrapped.action);
  });
}

/// For td3_serve.Client, which attaches its remote before it calls the others.
void bind_halves(py::class_<PythonRunner>& runner) {
  runner.def_readwrite("_remote_half", &PythonRunner::remote)
      .def_readonly("_stepping", &PythonRunner::stepping)
      .def("_make_request",
           [](PythonRunner& self) { self.remote->exchange.make_request(self.runner); })
      .def("_begin",
           [](py::handle self, py::handle observation, py::handle given_age) {
             PythonRunner& wrapped = self.cast<PythonRunner&>();
             const double age = read_age(wrapped, given_age);
             py::object converted;
             const auto values = read_observation(self, wrapped, observation, converted);
             const Stepping stepping(wrapped);
             if (wrapped.remote->begin(wrapped.runner, values, age)) self.attr("_ask")(py::none());
           })
      .def("_finish", [](py::handle self, py::handle out) {
        PythonRunner& wrapped = self.cast<PythonRunner&>();
        return deliver(self, wrapped, out, [&] {
          return wrapped.remote->finish(self, wrapped.runner, wrapped.action);
        });
      });
}

/// A plain CPython method: pybind11's dispatch alone takes as long as a small policy's whole step.
PyObject* step_method(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                      PyObject* keywords) {
  try {
    constexpr const char* names[] = {"obs", "out", "age"};
    constexpr const char* usage = "the call is step(obs, out=None, age=None)";
    PyObject* given[3] = {};
    if (count > 3) throw py::type_error(usage);
    std::copy_n(arguments, count, given);
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
      const auto name = std::find_if(names, names + 3, [&](const char* candidate) {
        return PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, k), candidate) == 0;
      });
      if (name == names + 3 || given[name - names]) throw py::type_error(usage);
      given[name - names] = arguments[count + k];
    }
    if (!given[0]) throw py::type_error(usage);
    return step(self, given[0], given[1], given[2]).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef step_definition = {
    "step", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(step_method)),
    METH_FASTCALL | METH_KEYWORDS,
    "step($self, obs, out=None, age=None)\n--\n\n"
    "The action for one observation, `age` seconds old: a new float32 array, or `out` filled."};

void bind_status(py::module_& module) {
  py::native_enum<Fault> faults(module, "Fault", "enum.IntEnum", "Why a step failed.");
  for (int number = 0; number <= static_cast<int>(Fault::runaway); ++number) {
    faults.value(to_string(static_cast<Fault>(number)), static_cast<Fault>(number));
  }
  faults.finalize();
  py::native_enum<Warning>(module, "StepWarning", "enum.IntFlag", "Bits of Status.warnings.")
      .value("action_clipped", action_clipped)
      .value("observation_out_of_range", observation_out_of_range)
      .value("change_limited", change_limited)
      .value("observation_outside_space", observation_outside_space)
      .finalize();

  const py::handle warning_type = module.attr("StepWarning");
  py::class_<Status>(module, "Status", "The outcome of one step.")
      .def_property_readonly("ok", &Status::ok)
      .def_property_readonly("fault", [](const Status& status) { return status.fault; })
      .def_readonly("latched", &Status::latched)
      .def_property_readonly(
          "warnings",
          [warning_type](const Status& status) { return warning_type(status.warnings); })
      .def_property_readonly("element",
                             [](const Status& status) {
                               return status.element < 0 ? std::nullopt
                                                         : std::optional(status.element);
                             })
      .def("__bool__", &Status::ok)
      .def("__repr__", [](py::handle self) {
        return py::str(
                   "Status(fault={0.fault.name}, latched={0.latched}, warnings={0.warnings.name}, "
                   "element={0.element})")
            .format(self);
      });
}

/// An array over memory of the runner's, which it keeps alive.
py::array view(Span<const float> values, py::handle runner, bool writable) {
  py::array array = Floats(static_cast<py::ssize_t>(values.size()), values.data(), runner);
  if (!writable) array.attr("setflags")(py::arg("write") = false);
  return array;
}

void reset(py::handle self, py::handle pose) {
  PythonRunner& wrapped = self.cast<PythonRunner&>();
  const py::object given = pose.is_none() ? py::none() : self.attr("_as_pose")(pose);
  wrapped.expect_idle();
  if (given.is_none()) {
    wrapped.runner.reset();
  } else if (!wrapped.runner.reset(given.cast<std::vector<float>>())) {
    throw py::value_error(
        detail::join("the pose must be ", wrapped.action.size(), " finite numbers"));
  }
  wrapped.lacks_pose &= given.is_none();
  if (wrapped.remote) wrapped.remote->pending = false;
}

void bind_options(py::module_& module) {
  py::class_<RunnerOptions>(module, "RunnerOptions")
      .def(py::init<>())
      .def_readwrite("hold_steps", &RunnerOptions::hold_steps)
      .def_readwrite("safe_action", &RunnerOptions::safe_action)
      .def_readwrite("max_age", &RunnerOptions::max_age)
      .def_property("observation_limit", nullptr,
                    [](RunnerOptions& self, std::vector<float> limits) {
                      self.observation_limit = std::move(limits);
                    })
      .def_property("frozen_after", nullptr,
                    [](RunnerOptions& self, double seconds) { self.frozen_after.all = seconds; })
      .def_property("frozen_terms", nullptr,
                    [](RunnerOptions& self, std::map<std::string, double> seconds) {
                      self.frozen_after.by_term = std::move(seconds);
                    })
      .def_readwrite("safe_time", &RunnerOptions::safe_time)
      .def_readwrite("safe_extras", &RunnerOptions::safe_extras)
      .def_readwrite("max_tilt", &RunnerOptions::max_tilt)
      .def_readwrite("runaway_check", &RunnerOptions::runaway_check)
      .def_readwrite("limit_to_space", &RunnerOptions::limit_to_space)
      .def_readwrite("action_low", &RunnerOptions::action_low)
      .def_readwrite("action_high", &RunnerOptions::action_high)
      .def_readwrite("max_change", &RunnerOptions::max_change)
      .def_readwrite("blend_time", &RunnerOptions::blend_time)
      .def_readwrite("control_period", &RunnerOptions::control_period)
      .def_readwrite("observation_names", &RunnerOptions::observation_names)
      .def_readwrite("action_names", &RunnerOptions::action_names)
      .def_readwrite("record_steps", &RunnerOptions::record_steps)
      .def_readwrite("record_state_size", &RunnerOptions::record_state_size);
}

py::tuple counters(const PythonRunner& self) {
  const Counters c = self.runner.counters();
  return py::make_tuple(c.steps, c.evaluations, c.faults, c.latches, c.action_clipped,
                        c.change_limited, c.observation_out_of_range, c.resets, c.swaps,
                        c.observation_outside_space);
}

}  // namespace

void bind_runner(py::module_& module) {
  using Path = std::filesystem::path;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  bind_status(module);
  bind_options(module);
  py::class_<PythonRunner> runner(module, "Runner");
  runner.def(py::init<const Policy&, const RunnerOptions&>())
      .def_property_readonly("status",
                             [](const PythonRunner& self) { return self.runner.status(); })
      .def("reset", reset, py::arg("pose") = py::none(),
           "Clear the policy's memory, the held action and the latch. The change limit and the "
           "blend start from `pose`, or else from the observed joint positions or the safe action.")
      .def_readonly("_rehearsal", &PythonRunner::rehearsal)
      .def(
          "trip", [](PythonRunner& self) { self.runner.trip(); },
          "From any thread: the next step latches, with the fault `tripped`.")
      .def_property_readonly(
          "safe_action",
          [](py::handle self) {
            return view(self.cast<PythonRunner&>().runner.safe_action(), self, false);
          },
          "In the caller's order.")
      .def("_swap", [](PythonRunner& self, const Policy& policy) { self.runner.swap(policy); })
      .def(
          "_dump", [](const PythonRunner& self, const Path& path) { self.runner.dump(path); },
          Unlocked())
      .def_readwrite("_recorder_is_lost", &PythonRunner::recorder_is_lost)
      .def_readwrite("_lacks_pose", &PythonRunner::lacks_pose)
      .def("_counters", counters)
      .def("_place",
           [](PythonRunner& self, const std::string& name) {
             const Span<float> part = self.runner.observation(name);
             return py::slice(py::int_(part.begin() - self.runner.observation().begin()),
                              py::int_(part.end() - self.runner.observation().begin()), py::none());
           })
      .def("_names",
           [](const PythonRunner& self) {
             return std::pair(self.runner.observation_names(), self.runner.action_names());
           })
      .def("_observation",
           [](py::handle self, std::optional<std::string> name) {
             Runner& own = self.cast<PythonRunner&>().runner;
             return view(name ? own.observation(*name) : own.observation(), self, true);
           })
      .def("_extra", [](py::handle self, const std::string& name) {
        return view(self.cast<PythonRunner&>().runner.extra(name), self, false);
      });
  bind_halves(runner);
  py::class_<Recorder>(module, "Recorder")
      .def(py::init(
          [](const PythonRunner& of, const Path& path) { return Recorder(of.runner, path); }))
      .def("close", &Recorder::close, Unlocked())
      .def_property_readonly("written", &Recorder::written)
      .def_property_readonly("dropped", &Recorder::dropped);
  runner.attr("step") = py::reinterpret_steal<py::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(runner.ptr()), &step_definition));
  module.attr("never_latch") = detail::never_latch;
}

}  // namespace td3::python
