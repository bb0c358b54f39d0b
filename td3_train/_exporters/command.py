"""`export`: a run, an agent or a policy file, written as a policy file."""

import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from td3_serve import Policy, _core
from td3_serve._runtime import backends
from td3_serve._runtime.guard_summary import guard_summary
from td3_serve._runtime.tolerances import Tolerances
from td3_serve._shared.errors import PolicyError, UsageError, listing
from td3_serve._shared.outputs import Output
from td3_train._actor.diagnosis import diagnose
from td3_train._actor.trained import TrainedActor, chosen_actor
from td3_train._agent.agent import Agent, actor_of, checkpoint_of
from td3_train._data.findings import outliers
from td3_train._data.statistics import IGNORED
from td3_train._envs.declared import spec_as_json
from td3_train._exporters.actor import actor_policy
from td3_train._exporters.contract import read_entries, write_entries
from td3_train._exporters.header import prefix_from, to_header
from td3_train._exporters.portable import make_portable, make_static
from td3_train._exporters.privacy import remove_secrets
from td3_train._exporters.torchscript import to_torchscript
from td3_train._exporters.with_spec import policy_with_spec
from td3_train._reporter import say
from td3_train._run import folder as run_folder

_FORMATS = (".onnx", ".pt", ".h")
# A TOML file, or its table.
GivenSpec = str | os.PathLike[str] | Mapping[str, Any]


def _read_policy(path: Path) -> onnx.ModelProto:
    policy = Policy(path)
    if policy.backend == "torchscript":
        raise UsageError(f"{path} is TorchScript. Export from the run, or from its .onnx file")
    if not policy.contract.sealed:
        raise UsageError(
            f"{path} has no contract. Give it one with `td3 import {path} -o policy.onnx`"
        )
    return onnx.load_model_from_string(path.read_bytes())


def _warn_of_surprises(trained: TrainedActor, checkpoint: str, has_spec: bool) -> None:
    if not trained.is_trained:
        other = ". The latest may be trained: --checkpoint latest" * (checkpoint == "best")
        warnings.warn(f"this actor is untrained, since it has had no update{other}", stacklevel=3)
    actions = trained.interface.exported.actions
    is_zero_outside = np.clip(0, actions.low, actions.high).any()
    if trained.config.safe_action is None and is_zero_outside and not has_spec:
        warnings.warn(
            "zero is outside an action's bounds, so its safe action is the nearest bound. To "
            "choose another, put safe_action in the run's config.toml",
            stacklevel=3,
        )


def _report_training(trained: TrainedActor) -> None:
    """What has gone wrong in it, and the elements of which it has shown the actor little."""
    scaling, seen = trained.scaling, trained.interface.actor_observations
    if diagnosis := diagnose(trained):
        warnings.warn(diagnosis.text, stacklevel=3)
    for outlier in outliers(scaling, trained.interface.stored_observations.labels):
        warnings.warn(f"in training, {outlier.text}", stacklevel=3)
    names, normalizer = np.array(seen.labels), scaling.normalizer()
    is_ignored = (
        normalizer.divisor[: seen.size] >= IGNORED if normalizer else np.zeros(seen.size, bool)
    )
    is_constant = scaling.statistics.is_constant[: seen.size]
    for which, effect in (
        (is_ignored, "the policy ignores them"),
        (is_constant & ~is_ignored, "the action for any other value is arbitrary"),
    ):
        if which.any():
            warnings.warn(
                f"these were constant in training, so {effect}: {listing(names[which].tolist())}",
                stacklevel=3,
            )
    is_rare = (scaling.scaled & (scaling.statistics.rarity > 0))[: seen.size]
    if (is_rare := is_rare & ~is_constant & ~is_ignored).any():
        say(
            "These rarely changed in training, and are not scaled up: "
            f"{listing(names[is_rare].tolist())}"
        )


def _policy(
    trained: TrainedActor, spec: GivenSpec | None, checkpoint: str | None, keep: Collection[str]
) -> onnx.ModelProto:
    """A spec that is given takes the place of the env's."""
    if spec is not None:
        origin = os.fspath(spec) if isinstance(spec, str | os.PathLike) else "the spec"
        return policy_with_spec(trained, spec_as_json(spec, "the spec"), origin, checkpoint, keep)
    if declared := trained.interface.spec:
        return policy_with_spec(trained, declared.text, "the env's policy_spec", checkpoint, keep)
    return actor_policy(trained, checkpoint, keep)


def export(
    source: Agent | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    spec: GivenSpec | None = None,
    checkpoint: str | None = None,
    actor: str = "main",
    static: bool = False,
    prefix: str | None = None,
    keep: Collection[str] = (),
    int8_tolerance: float | None = None,
    force: bool = False,
) -> Path:
    """Do what `td3 export` does. The extension of `output` chooses ONNX, TorchScript or C.

    The file is written only once it has passed the checks that loading it makes.
    """
    output = Path(output)
    kind = output.suffix.lower()
    if kind not in _FORMATS:
        raise UsageError(f"the output's name must end in .onnx, .pt or .h, unlike {output}")
    if prefix is not None and kind != ".h":
        raise UsageError("--prefix is for the symbols of a .h file")
    if Tolerances(int8_tolerance=int8_tolerance).given() and kind != ".h":
        raise UsageError(
            "--int8-tolerance is for a .h file here. Other files keep float32 weights: give the "
            "tolerance where you load them"
        )
    keep = [keep] if isinstance(keep, str) else keep
    inputs = [None if isinstance(source, Agent) else source]
    inputs += [spec] if isinstance(spec, str | os.PathLike) else []
    out = Output(output, "header" if kind == ".h" else "policy", inputs=inputs, force=force)

    if isinstance(source, Agent):
        if checkpoint:
            raise UsageError("an Agent has no checkpoints to choose from: it is exported as it is")
        trained = actor_of(source, actor)
        model = _policy(trained, spec, checkpoint_of(source), keep)
        _report_training(trained)
    elif run_folder.is_training_output(Path(source)):
        name, trained = chosen_actor(Path(source), checkpoint, actor)
        if not (trained.is_trained or checkpoint or name == "given"):
            raise UsageError(
                f"the actor of {os.fspath(source)} is untrained, since it has had no update. Train "
                "on with --resume, or export it all the same with --checkpoint latest"
            )
        say(f"Took the {name} checkpoint: the {actor} actor at step {trained.steps}")
        _warn_of_surprises(trained, name, bool(spec or trained.interface.spec))
        _report_training(trained)
        model = _policy(trained, spec, name, keep)
    elif spec is not None:
        raise UsageError("--spec is for a run here. For a policy file, use `td3 import --spec`")
    elif checkpoint or actor != "main":
        raise UsageError("--checkpoint and --actor choose within a run, and this is a policy file")
    else:
        model = _read_policy(Path(source))
        if kind != ".h":  # a header takes none of the metadata, and names this file's checksum
            make_portable(model)
            write_entries(model, remove_secrets(model, read_entries(model), keep))

    if static:
        make_static(model)
        write_entries(model, read_entries(model))
    data = to_torchscript(model) if kind == ".pt" else model.SerializeToString()
    try:
        contract = backends.load(data).core.contract
    except (_core.Error, PolicyError) as error:
        raise PolicyError(f"{output} was not written, since it would not load: {error}") from None
    if kind == ".h":
        prefix = prefix_from(output.stem) if prefix is None else prefix
        header = to_header(model, prefix, int8_tolerance)
        if header.int8_error is not None:
            say(f"With int8 weights, actions were off by up to {header.int8_error:.2g}")
        data = header.text.encode()
        say(
            f"Flash: {header.constant_bytes:,} bytes of constants, and a few KB of code. "
            f"RAM: {header.runner_bytes:,} bytes for each runner, and as much for the self-test"
        )
    out.write(data)
    for label, text in guard_summary(contract).items():
        say(f"{label}: {text}")
    return output
