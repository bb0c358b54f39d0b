"""Checkpoints: files that hold an actor's weights, but not its code."""

import re
from dataclasses import replace
from pathlib import Path

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, UsageError, listing
from td3_train._importers import conversions
from td3_train._importers.checkpoints import d3rlpy, fasttd3, rl_games, rsl_rl, sb3, skrl, tianshou
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.pickles import load_checkpoint
from td3_train._importers.checkpoints.state_dict import read_state_dict
from td3_train._importers.checkpoints.weights import Weights
from td3_train._importers.normalizer import StoredNormalizer
from td3_train._reporter import say

_VEC_NORMALIZE_NAME = r"(?i)vec_?norm"
_SCALER_NAME = (
    r"(?i)obs_?rms|(observation|state)_preprocessor|(obs|state)[a-z]*_?(norm|scaler|mean)"
)


def _read_scaler(path: Path) -> StoredNormalizer:
    try:
        weights = Weights.of(load_checkpoint(_core.read_file(path)))
    except PolicyError:
        weights = Weights({})
    if not skrl.is_scaler(weights):
        raise UsageError(
            f"--normalizer takes skrl's scaler or d3rlpy's params.json, and {path} is not this "
            "policy's. Give other statistics in a spec's [normalizer]"
        )
    return skrl.read_scaler(weights)


def _beside_its_scaler(actor: StoredActor, path: Path) -> StoredActor:
    """A file beside it, or where RL Zoo puts it, is a sign that training used one."""
    is_sb3 = actor.format == sb3.FORMAT
    pattern = _VEC_NORMALIZE_NAME if is_sb3 else _SCALER_NAME
    places = sorted([*path.parent.glob("*.*"), *path.with_suffix("").glob("*.*")])
    found = [
        place.name
        for place in places
        if re.search(pattern, place.name) and place.suffix != ".py" and place.stem != path.stem
    ]
    if not found or actor.normalizer or actor.lacks_normalizer:
        return actor
    if is_sb3:
        actor, advice = replace(actor, defaults=()), conversions.SAVE_VEC_NORMALIZE
    else:
        advice = "Give skrl's with --normalizer FILE, and any other in a spec's [normalizer]"
    return replace(actor, lacks_normalizer=f"{found[0]} lies beside it. {advice}")


def _with_scaler(actor: StoredActor, path: Path, scaler: Path | None) -> StoredActor:
    if scaler is None:
        return _beside_its_scaler(actor, path)
    if actor.normalizer:
        raise UsageError("the file has a normaliser of its own. Leave --normalizer out")
    return replace(actor, normalizer=_read_scaler(scaler), lacks_normalizer=None)


def _read(weights: Weights, path: Path, scaler: Path | None) -> StoredActor:
    if skrl.is_scaler(weights):
        raise UsageError("it is skrl's scaler. Import the policy, and give this as --normalizer")
    if d3rlpy.recognises(weights):
        actor = d3rlpy.read(weights, _core.read_file(scaler) if scaler else None)
    else:
        known = next(
            (x for x in (fasttd3, rsl_rl, rl_games, tianshou) if x.recognises(weights)), None
        )
        read = (
            known.read
            if known
            else skrl.read
            if skrl.recognises(weights, path)
            else read_state_dict
        )
        actor = _with_scaler(read(weights), path, scaler)
    if weights.left_out:
        modules = dict.fromkeys(".".join(name.split(".")[:2]) for name in weights.left_out)
        say(f"Left out {listing(modules, 24)}")
    return actor


def read_pickle(data: bytes, path: Path, scaler: Path | None) -> StoredActor:
    """`scaler` is the file of --normalizer."""
    if saved := d3rlpy.read_saved(data):
        if scaler:
            raise UsageError("the file records its scalers. Leave --normalizer out")
        return d3rlpy.read(*saved)
    return _read(Weights.of(load_checkpoint(data)), path, scaler)


def read_safetensors(data: bytes, path: Path, scaler: Path | None) -> StoredActor:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(data)
    except SafetensorError as error:
        raise PolicyError(f"it is a truncated or damaged safetensors file: {error}") from None
    weights = Weights.of(dict(sorted(tensors.items())))
    return _read(replace(weights, is_ordered=False), path, scaler)


def read_sb3(entries: dict[str, bytes], path: Path, scaler: Path | None) -> StoredActor:
    return _with_scaler(sb3.read(entries), path, scaler)
