"""`td3 import`: a policy that was trained elsewhere, written as a policy file."""

import hashlib
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from td3_serve import _core
from td3_serve._runtime import backends
from td3_serve._runtime.guard_summary import guard_summary
from td3_serve._shared.errors import PolicyError, UsageError
from td3_serve._shared.observation import Doubles
from td3_serve._shared.outputs import Output
from td3_train._envs.make import EnvMaker
from td3_train._exporters.contract import seal
from td3_train._importers import conversions, mjlab, spec_normalizer
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.decisions import from_actor
from td3_train._importers.disambiguation import disambiguated
from td3_train._importers.formats import read_source
from td3_train._importers.given_spec import given_spec
from td3_train._importers.normalizer import StoredNormalizer, normalized
from td3_train._importers.options import Options
from td3_train._importers.other_networks import encoder_files, other_networks
from td3_train._importers.questions import ImportContext, Question
from td3_train._importers.scaling import graph_to_bounds
from td3_train._importers.trials import Trials
from td3_train._reporter import say
from td3_train._run import folder as run_folder
from td3_train._spec.network import Network, bounded
from td3_train._spec.processing import processed
from td3_train._spec.schema import Spec

__all__ = ["Options", "import_policy"]

_SAMPLES = 128


def _expect_options_fit(source: Network | StoredActor, options: Options) -> None:
    if isinstance(source, StoredActor):
        if options.action_output or options.state or options.input_shape:
            raise UsageError(
                "--action-output, --state and --input-shape are for a graph's ports, and this is a "
                "checkpoint"
            )
        if source.normalizer and options.has_no_normalizer:
            raise UsageError("the file has a normaliser, but --normalizer says none")
    elif options.activation or options.output or options.layers or options.max_action:
        raise UsageError(
            "--activation, --output, --layers and --max-action are for checkpoints: this graph "
            "records its own"
        )
    elif options.scaler_file:
        raise UsageError("--normalizer FILE is for checkpoints. Use a spec's [normalizer]")
    if options.reseal and (
        isinstance(source, StoredActor) or "resealed" not in source.draft.source
    ):
        raise UsageError(
            "--reseal is for an edited policy file, and this has no contract. Leave it out"
        )


def _upright(random: np.random.Generator, count: int, quaternion: str | None) -> Doubles:
    """Gravity terms that lean a little, so that a runner takes the check vectors too."""
    if quaternion:  # at any heading, and with either sign
        heading, (x, y) = random.uniform(0, 2 * np.pi, count), random.uniform(-0.1, 0.1, (2, count))
        parts = {"w": np.cos(heading), "x": x, "y": y, "z": np.sin(heading)}
        leaning = np.stack([parts[each] for each in quaternion], axis=1)
    else:
        leaning = [0, 0, -1] + 0.2 * random.uniform(-1, 1, (count, 3))
    return np.asarray(leaning / np.linalg.norm(leaning, axis=1, keepdims=True))


def _episodes(network: Network, seen: Doubles | None, rows: int) -> Iterator[Doubles]:
    """Observations to check with. The later ones are for graphs that the first do not suit."""
    size, random = network.observation_size, np.random.default_rng(0)
    centre, spread = network.typical or (0, 1)
    count = max(rows, min(_SAMPLES, (1 << 20) // size))
    drawn = centre + spread * random.standard_normal((count, size))
    safety, start = network.draft.completed_safety(network.action_size), 0
    for name, length in network.draft.observation_terms:
        if safety.term_kinds[name] == "gravity":
            drawn[:, start : start + length] = _upright(random, count, safety.quaternions.get(name))
        start += length
    if seen is not None:
        drawn = seen[:: 1 if network.state_size else max(len(seen) // count, 1)][:count]
    yield drawn
    yield drawn[:rows]  # feedback can amplify rounding over a long episode
    if seen is None and network.typical is None:
        yield random.uniform(0, 1, (rows, size))  # for roots, logarithms and indices


def _sealed(network: Network, seen: Doubles | None, rows: int) -> onnx.ModelProto:
    model, failures = network.model, []
    for key, value in network.metadata.items():
        model.metadata_props.add(key=key, value=value)
    for drawn in _episodes(network, seen, rows):
        observations = drawn.astype(np.float32)
        try:
            actions = np.array(list(map(network.reference(), observations.astype(np.float64))))
            return seal(model, network.draft, observations, actions, rows)
        except PolicyError as error:
            failures.append(error)
    if network.draft.source.get("format") == "TorchScript":
        raise PolicyError(
            f"{failures[0]}. In TorchScript, a large error comes from a write into a view of a "
            "tensor, which torch's exporter misses: compute a new tensor instead"
        )
    raise failures[0]


def _completed(network: Network, given: ImportContext, trials: Trials | None) -> Network:
    """With all that lies between the network and the env."""
    if trials:
        trials.expect_actions(network.action_size)
    network = processed(network, given.spec, given.others)
    network = bounded(network, given.options.action_bounds(network.action_size))
    return bounded(network, given.env_bounds)


def _normalizer(
    source: Network | StoredActor, options: Options, spec: Spec
) -> StoredNormalizer | None:
    own = source.normalizer if isinstance(source, StoredActor) else None
    terms = source.terms if isinstance(source, StoredActor) else source.draft.observation_terms
    if not spec.normalizer:
        return own
    return spec_normalizer.from_spec(spec.normalizer, options.spec, terms, own)


def _from_checkpoint(actor: StoredActor, given: ImportContext, trials: Trials | None) -> Network:
    options, spec = given.options, given.spec
    is_answered = spec.normalizer or options.has_no_normalizer
    unnormalized = "\n\nIf observations were not normalised, pass --normalizer none"
    lacking = actor.lacks_normalizer and not is_answered
    actor = replace(actor, normalizer=_normalizer(actor, options, spec))

    def build(answered: Options) -> Network:
        return _completed(from_actor(actor, replace(given, options=answered)), given, trials)

    say(f"Read a checkpoint ({actor.format}) with the layers {actor.names()}")
    question = Question(f"its normaliser: {actor.lacks_normalizer}{unnormalized}")
    network = disambiguated(build, options, trials, [question] if lacking else [])
    say(f"Took {'its normaliser, then ' * bool(actor.normalizer)}{network.draft.source['layers']}")
    if actor.usual_activation and not (options.activation or options.layers):
        say(
            f"Took {actor.usual_activation}, which {actor.format}'s script has. If yours differs, "
            "pass --activation"
        )
    for default in actor.defaults:
        say(f"Took {default}")
    return network


def _from_graph(source: Network, given: ImportContext, trials: Trials | None) -> Network:
    if "spec" in source.draft.source and (given.spec.changes_values or given.spec.normalizer):
        raise UsageError(
            "this policy has its processing in the graph already, and a spec would apply it twice. "
            "Import the file that it was made from"
        )
    source = normalized(source, _normalizer(source, given.options, given.spec))

    def build(answered: Options) -> Network:
        return _completed(graph_to_bounds(source, replace(given, options=answered)), given, trials)

    return disambiguated(build, given.options, trials, [])


def _import(file: Path, out: Path, options: Options, spec: Spec, trials: Trials | None) -> bytes:
    data = _core.read_file(file)
    sizes = spec.term_sizes()
    if trials and not spec.observation:
        sizes = dict(trials.observations.terms) or {"": trials.observations.size}
    # Terms then feed every input but the memory, so no other output needs asking about.
    feeds_back = any(term.source_kind == "output" for term in spec.observation)
    reading = replace(options, state=[*options.state, "none"]) if feeds_back else options
    source = read_source(data, file, reading, sizes)
    _expect_options_fit(source, options)

    def read_again(changed: Options) -> Network:
        other = read_source(data, file, changed, sizes)
        if isinstance(other, StoredActor):
            raise UsageError("a term takes one of the network's outputs, but a checkpoint has one")
        return normalized(other, _normalizer(other, options, spec))

    others = other_networks(spec, reading, read_again)
    given, is_raw = ImportContext(options, spec, trials.bounds if trials else None, others), False
    if isinstance(source, StoredActor):
        network = _from_checkpoint(source, given, trials)
    else:
        is_applied = spec.action.rescales or "spec" in source.draft.source
        is_raw = mjlab.recognises(source.metadata) and not is_applied
        if is_raw and not (options.raw or options.reseal):
            raise mjlab.ask_for_spec(source, out, options.spec)
        network = _from_graph(source, given, trials)
    seen = None
    if trials:
        network, seen = trials.describe(network)

    facts = {"td3_version": version("td3"), "sha256": hashlib.sha256(data).hexdigest()}
    facts |= network.draft.source
    if spec.changes_values:
        facts["spec"] = "applied"
    if is_raw:
        facts["warning"] = mjlab.UNAPPLIED
    elif mjlab.UNAPPLIED in facts.get("warning", "") or spec.normalizer:
        facts.pop("warning", None)
    network = replace(network, draft=replace(network.draft, source=facts))
    return bytes(_sealed(network, seen, max(8, spec.longest_history + 2)).SerializeToString())


def _naming(file: Path, error: Exception) -> UsageError | PolicyError:
    """With the file's name, also in the commands and the Python that the message shows."""
    text = re.sub(r"(?<=load\()FILE", lambda _: repr(str(file)), str(error))
    text = re.sub(r"(?<!--normalizer )\bFILE\b", lambda _: shlex.quote(str(file)), text)
    return (UsageError if isinstance(error, UsageError) else PolicyError)(f"{file}: {text}")


def import_policy(file: Path, out: Path, options: Options) -> None:
    """The file is written only once it agrees with its source, and has passed loading's checks."""
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"the output's name must end in .onnx, unlike {out}")
    if file.is_dir() and run_folder.holds_run(file):
        raise UsageError(f"{file} is a run of td3's own. Use `td3 export {file} -o {out}`")
    if file.is_dir() and (advice := conversions.for_folder(file)):
        raise _naming(file, PolicyError(advice))
    inputs = [None if options.reseal else file, options.spec, options.scaler_file, options.robot]
    Output(out, "policy", inputs=inputs, force=options.force)
    spec, write_spec = given_spec(file, out, options)
    inputs += encoder_files(spec, options.spec).values()
    output = Output(out, "policy", inputs=inputs, force=options.force)
    with ExitStack() as stack:
        trials = None
        if options.env:
            trials = Trials(options.env, EnvMaker(options.env, {}, stack).one())
        try:
            data = _import(file, out, options, spec, trials)
            loaded = backends.load(data)
        except (_core.Error, PolicyError, UsageError) as error:
            raise _naming(file, error) from None
    output.write(data)
    write_spec()
    contract = loaded.core.contract
    say(
        f"{contract.observation_size} observations, {contract.action_size} actions"
        f"{f', a state of {contract.state_size}' if contract.state_size else ''}. "
        f"On its check vectors it is within {loaded.core.check_error:.2g} of the source"
    )
    for label, text in guard_summary(contract).items():
        say(f"{label}: {text}")
    if not np.isfinite([contract.action_low, contract.action_high]).all():
        passed = (
            "any within two turns of the safe action" if contract.is_legged else "any finite one"
        )
        say(
            f"Its actions are unbounded, so the guard passes {passed}. Bound them with "
            "--bounds, a spec's low and high, or the runner's action_low and action_high"
        )
    if loaded.fallback_reason:
        warnings.warn(f"it runs only on ONNX Runtime, since {loaded.fallback_reason}", stacklevel=2)
