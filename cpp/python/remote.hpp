// What a td3_serve.Client adds to the runner. A step that goes well stays in C++. Anything else,
// such as reconnecting, HTTP or a new policy, is left to the client's `_ask`.
#pragma once

#include "bindings.hpp"
#include "serving/exchange.hpp"

namespace td3::python {

struct Remote {
  /// Seconds from the start of a step to its deadline.
  explicit Remote(double seconds) : timeout(seconds) {}

  /// Returns whether the step needs a reply.
  bool begin(Runner& runner, Span<const float> observation, double age);
  /// Asks, if that is needed, and runs the guard.
  Status finish(py::handle client, Runner& runner, Span<float> action);

  /// Tells the server that a step is coming, if that takes no waiting.
  void prepare() const;

  const double timeout;
  detail::serving::Exchange exchange;
  /// Null unless a connection that carries frames is open.
  std::shared_ptr<detail::serving::Caller> caller;
  /// Whether a step has begun, whether it needs a reply, and whether its request has been sent.
  bool pending = false, wanted = false, posted = false;

 private:
  bool ask_directly();
};

}  // namespace td3::python
