#include "remote.hpp"

#include <utility>

#include "channels.hpp"

namespace td3::python {

using namespace detail::serving;

bool Remote::begin(Runner& runner, Span<const float> observation, double age) {
  if (pending) throw std::runtime_error("a step has been sent: collect() it, or reset()");
  wanted = exchange.begin(runner, observation, age, Clock::now() + as_duration(timeout));
  pending = true;
  posted = false;
  return wanted;
}

bool Remote::ask_directly() {
  const std::shared_ptr<Caller> line = caller;
  if (!line) return false;
  const py::gil_scoped_release released;
  try {
    if (!posted) line->post(Kind::step, exchange.checksum(), exchange.request());
    posted = true;
    const std::optional<Frame> reply = line->peek(exchange.deadline());
    if (!reply || reply->kind != Kind::action) return false;
    exchange.answer(*reply);
    line->pop(*reply);
    return true;
  } catch (const std::runtime_error&) {
    return false;  // `_ask` meets the same error
  }
}

Status Remote::finish(py::handle client, Runner& runner, Span<float> action) {
  if (!std::exchange(pending, false)) throw std::runtime_error("no step has been sent");
  if (wanted && !ask_directly()) client.attr("_ask")(as_seconds(exchange.deadline()));
  return exchange.finish(runner, action);
}

void Remote::prepare() const {
  if (!caller || pending) return;
  try {
    caller->post_prepare();
  } catch (const std::runtime_error&) {
    // The step meets the same error, and reconnects.
  }
}

void bind_remote(py::module_& module) {
  py::class_<Caller, std::shared_ptr<Caller>>(module, "Caller")
      .def(py::init<std::shared_ptr<Channel>>())
      .def("post", [](Caller& caller, std::uint16_t kind, std::uint64_t checksum,
                      std::string_view payload) { caller.post(Kind{kind}, checksum, payload); })
      .def("reply", [](Caller& caller, double until) {
        const std::optional<Frame> frame =
            wait_until(until, [&](Time t) { return caller.peek(t); });
        py::object result = as_tuple(frame);
        if (frame) caller.pop(*frame);
        return result;
      });

  py::class_<Remote, std::shared_ptr<Remote>>(module, "Remote")
      .def(py::init<double>())
      .def_readwrite("caller", &Remote::caller)
      .def_readwrite("posted", &Remote::posted)
      .def("policy", [](const Remote& self, const Contract& c) { return self.exchange.policy(c); })
      .def("request", [](const Remote& self) { return py::bytes(self.exchange.request()); })
      .def("answer",
           [](Remote& self, std::uint16_t kind, std::uint64_t checksum, std::string_view payload) {
             self.exchange.answer({Kind{kind}, 0, checksum, payload});
           })
      .def("fail", [](Remote& self, Fault fault) { self.exchange.fail(fault); });
}

}  // namespace td3::python
