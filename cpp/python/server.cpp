// What the server does without the GIL, so that no client holds up another.
#include "channels.hpp"
#include "runtime/evaluator.hpp"
#include "serving/json_tensors.hpp"
#include "serving/session.hpp"

namespace td3::python {
namespace {

using namespace detail;
using namespace detail::serving;

// Bytes. For fewer, getting the GIL back could take longer than the work.
constexpr std::size_t worth_releasing = 4096;

py::object answer_steps(Session& session, Channel& channel, const Policy& policy,
                        const Flag& retired, Statistics& statistics, const py::function& report) {
  Evaluator evaluator(policy);
  const bool in_python = is_in_python(policy);
  const Evaluate evaluate = [&](const float* request, float* reply) {
    std::optional<py::gil_scoped_acquire> held;
    if (in_python) held.emplace();
    const Status status = evaluator.run(request, request + policy.observation_size(), reply,
                                        reply + policy.action_size());
    if (status.fault == Fault::backend_failed) {
      const py::gil_scoped_acquire reporting;
      report(take_backend_exception());
    }
    return status;
  };
  const Prepare prepare = [&](const float* request, float* reply) {
    if (!policy.is_real_time()) return;
    evaluator.prepare(request, request + policy.observation_size());
    (void)evaluate(request, reply);
  };
  std::optional<Frame> frame;
  {
    const py::gil_scoped_release released;
    frame =
        session.answer_steps(channel, policy.contract(), evaluate, prepare, retired, statistics);
  }
  return as_tuple(frame);
}

py::tuple lift(std::string_view json, std::size_t max_rest) {
  Lifted lifted;
  {
    std::optional<py::gil_scoped_release> released;
    if (json.size() > worth_releasing) released.emplace();
    lifted = lift_tensors(json, max_rest);
  }
  py::list arrays;
  for (const Tensor& tensor : lifted.tensors)
    arrays.append(Floats(tensor.shape, tensor.values.data()));
  return py::make_tuple(py::bytes(lifted.rest), arrays);
}

py::bytes write(const Floats& values) {
  std::string text;
  {
    std::optional<py::gil_scoped_release> released;
    if (static_cast<std::size_t>(values.nbytes()) > worth_releasing) released.emplace();
    text = write_numbers({values.data(), static_cast<std::size_t>(values.size())});
  }
  return text;
}

template <class Counters>
std::vector<std::uint64_t> read(const Counters& counters) {
  return {counters.begin(), counters.end()};
}

}  // namespace

void bind_server(py::module_& module) {
  py::class_<Flag, std::shared_ptr<Flag>>(module, "Flag")
      .def(py::init([] { return std::make_shared<Flag>(false); }))
      .def("set", [](Flag& flag) { flag = true; })
      .def("__bool__", [](const Flag& flag) { return flag.load(); });

  py::class_<Statistics>(module, "Statistics")
      .def(py::init<>())
      .def_readonly_static("bounds", &Statistics::bounds)
      .def("add", &Statistics::add, py::arg("seconds"), py::arg("fault"), py::arg("warnings") = 0)
      .def_property_readonly("buckets", [](const Statistics& s) { return read(s.buckets); })
      .def_property_readonly("faults", [](const Statistics& s) { return read(s.faults); })
      .def_property_readonly("out_of_range",
                             [](const Statistics& s) { return s.out_of_range.load(); })
      .def_property_readonly("outside_space",
                             [](const Statistics& s) { return s.outside_space.load(); })
      .def_property_readonly("seconds",
                             [](const Statistics& s) { return double(s.nanoseconds) / 1e9; });

  py::class_<Session>(module, "Session")
      .def(py::init([](double idle, double stall, std::shared_ptr<Flag> stopping) {
        return Session(as_duration(idle), as_duration(stall), std::move(stopping));
      }))
      .def("next",
           [](Session& session, Channel& channel) {
             std::optional<py::gil_scoped_release> released(std::in_place);
             const std::optional<Frame> frame = session.next(channel);
             released.reset();
             return as_tuple(frame);
           })
      .def("answer_steps", answer_steps);

  module.def("lift_tensors", lift);
  module.def("write_numbers", write);
}

}  // namespace td3::python
