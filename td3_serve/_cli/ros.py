"""`td3 ros`."""

import typer

from td3_serve._cli.app import BackendOption, Float16Option, Int8Option, PolicyArgument, app


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def ros(
    context: typer.Context,
    path: PolicyArgument,
    backend: BackendOption = "auto",
    float16: Float16Option = None,
    int8: Int8Option = None,
) -> None:
    """Run a policy as a ROS 2 node. It starts disabled. What follows --ros-args is for ROS.

    \b
    Example: td3 ros policy.onnx --ros-args -r imu:=/imu/data -p max_age:=0.04
    """
    from importlib.util import find_spec

    from td3_serve import Policy, PolicyError
    from td3_serve._shared.errors import UsageError

    if context.args and context.args[0] != "--ros-args":
        raise UsageError(f"{context.args[0]!r} is no option of td3's. ROS's follow --ros-args")
    if not find_spec("rclpy"):
        raise PolicyError(
            "this needs ROS 2's rclpy. Source ROS's setup.bash, and install td3 for the Python "
            "that it uses"
        )
    from td3_serve._ros.node import run

    run(Policy(path, backend, float16_tolerance=float16, int8_tolerance=int8), context.args)
