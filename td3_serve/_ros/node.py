"""`td3 ros`: the timers, services and diagnostics around a `Controller`."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import NameValidationException
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import SetBool, Trigger

from td3_serve._recording.recorder import Recorder
from td3_serve._ros import parameters
from td3_serve._ros.controller import State, StateMachine
from td3_serve._ros.layout import PolicyLayout
from td3_serve._ros.publishers import Publishers
from td3_serve._ros.sensors import Sensors
from td3_serve._ros.subscriptions import Subscriptions
from td3_serve._runtime.options import GuardOptions
from td3_serve._runtime.policy import Policy
from td3_serve._shared.errors import UsageError, printable

# Seconds between two looks for new publishers, and between two diagnostics without news.
_DISCOVERY, _REPORT = 0.1, 1.0
_RECORDED_STEPS = 4096


def _declared(node: Any) -> dict[str, Any]:
    """The node has declared whatever it was given, so that a misspelt name shows."""
    given = {name: each.value for name, each in node.get_parameters_by_prefix("").items()}
    values = parameters.checked(
        {n: v.tolist() if hasattr(v, "tolist") else v for n, v in given.items()}
    )
    for name, (_, default, description) in parameters.PARAMETERS.items():
        descriptor = ParameterDescriptor(
            description=description, read_only=True, dynamic_typing=True
        )
        if name in given:
            node.undeclare_parameter(name)
        node.declare_parameter(name, None if default == [] else default, descriptor)
    # ROS ignores a file whose node's name does not match, and does not say so.
    chosen = [f"{name}={values[name]}" for name in values if name in given]
    node.get_logger().info(printable(f"Parameters: {', '.join(chosen) or 'all at their defaults'}"))
    return values


class PolicyNode:
    def __init__(self, node: Any, policy: Policy, stack: ExitStack) -> None:
        self._node, layout, values = node, PolicyLayout.of(policy.contract), _declared(node)
        sensors = Sensors(
            layout, values["command_timeout"], math.inf if values["use_stamps"] else -1
        )
        self._subscriptions = Subscriptions(node, layout, sensors, values["topics"])
        self._commands = Publishers(node, layout, sensors, values)
        options: Any = {
            name: values[name] for name in GuardOptions.__annotations__ if name in values
        }
        options["max_age"] = values["max_age"] or layout.usual_max_age
        options["action_names"] = self._commands.action_names
        options["record_steps"] = _RECORDED_STEPS * bool(values["record"])
        self._controller = controller = StateMachine(
            policy, sensors, values["max_command"], **options
        )
        self._commands.add_gains(controller.runner.extras)
        if values["record"]:
            stack.enter_context(Recorder(controller.runner, values["record"]))
        self._names = [term.name for term in layout.terms]
        self._period = values["control_period"] or layout.period
        self._policy = str(policy.path.name)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._reported: tuple[State | None, float] = None, -math.inf
        self._looked_at, self._clock_stands = -1, False
        self._serve(
            SetBool,
            "enable",
            lambda request: self._enable() if request.data else controller.disable(),
        )
        self._serve(Trigger, "trip", lambda _: controller.trip())
        self._serve(Trigger, "reset", lambda _: controller.reset())
        node.create_timer(self._period, self._step)
        # By the system's clock, so that it also goes on while a simulator's stands.
        node.create_timer(
            _DISCOVERY, self._look_around, clock=Clock(clock_type=ClockType.STEADY_TIME)
        )

    def _serve(self, kind: Any, name: str, serve: Callable[[Any], str]) -> None:
        def respond(request: Any, response: Any) -> Any:
            refusal = serve(request)
            response.success, response.message = not refusal, refusal or self._controller.state.name
            return response

        self._node.create_service(kind, f"~/{name}", respond)

    def _enable(self) -> str:
        if missing := "; ".join(self._subscriptions.missing() + self._subscriptions.doubled()):
            return missing
        refusal = self._controller.enable(self._node.get_clock().now().nanoseconds / 1e9)
        self._commands.take_the_robots_spelling()
        return refusal

    def _step(self) -> None:
        now = self._node.get_clock().now()
        if (action := self._controller.step(now.nanoseconds / 1e9)) is not None:
            self._commands.publish(action, now)
        if self._controller.state is not self._reported[0]:
            self._report()

    def _look_around(self) -> None:
        self._subscriptions.discover()
        now, before = self._node.get_clock().now().nanoseconds, self._looked_at
        self._looked_at, self._clock_stands = now, now == before
        if self._clock_stands and self._controller.state in (State.latched, State.stopping):
            self._step()
        if time.monotonic() - self._reported[1] > _REPORT:
            self._report()

    def _report(self) -> None:
        controller, level = self._controller, DiagnosticStatus.OK
        state, counters = controller.state, controller.runner.counters
        problems = [controller.cause] if controller.cause else self._subscriptions.missing()
        problems = problems or [
            *["the clock stands"] * self._clock_stands,
            *self._subscriptions.doubled(),
            *controller.late_terms(),
            *controller.warnings(),
            *self._commands.unheard(),
        ]
        if problems:
            level = DiagnosticStatus.ERROR if state is State.latched else DiagnosticStatus.WARN
        text = printable(": ".join(filter(None, [state.name, "; ".join(problems)])))
        if state is not self._reported[0]:
            self._node.get_logger().info(text)
        values = {"state": state.name, "fault": controller.runner.status.fault.name}
        values |= counters._asdict()
        values |= {
            f"age.{n}": f"{age:.4f}" for n, age in zip(self._names, controller.ages, strict=True)
        }
        status = DiagnosticStatus(
            level=level,
            name=self._node.get_fully_qualified_name(),
            message=text,
            hardware_id=self._policy,
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._diagnostics.publish(message)
        self._reported = state, time.monotonic()

    def stop(self) -> None:
        """Brings the robot to the safe action, by the system's clock and without the executor."""
        self._controller.stop()
        while self._controller.state is State.stopping:
            self._step()
            time.sleep(self._period)
        self._commands.flush()


def run(policy: Policy, arguments: Sequence[str]) -> None:
    """Until a signal ends it."""
    received: list[int] = []
    with ExitStack() as stack:
        # rclpy's own handlers would end publishing at once.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            before = signal.signal(number, lambda which, _: received.append(which))
            stack.callback(signal.signal, number, before)
        try:
            rclpy.init(args=["td3", *arguments], signal_handler_options=SignalHandlerOptions.NO)
            stack.callback(rclpy.try_shutdown)
            node = rclpy.create_node("td3", automatically_declare_parameters_from_overrides=True)
            stack.callback(node.destroy_node)
            policy_node = PolicyNode(node, policy, stack)
        except (RuntimeError, NameValidationException) as error:
            raise UsageError(f"ROS refuses its arguments: {error}") from None
        stack.callback(policy_node.stop)
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        while not received:
            executor.spin_once(_DISCOVERY)
