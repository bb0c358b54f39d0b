"""A spec from the metadata that mjlab puts into its ONNX files."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from td3_serve._shared.errors import UsageError
from td3_serve._shared.outputs import Output
from td3_train._spec.network import Network

UNAPPLIED = (
    "this gives mjlab's raw network output, and takes processed observations: its action scale and "
    "default pose are not applied"
)
_KEYS = ("joint_names", "default_joint_pos", "observation_names", "action_scale")
_XYZ = ["x", "y", "z"]
_KNOWN_TERMS: dict[str, dict[str, Any]] = {
    "base_lin_vel": {"names": _XYZ},
    "base_ang_vel": {"names": _XYZ},
    "projected_gravity": {"names": _XYZ, "range": [-1.01, 1.01]},
    "motion_anchor_pos_b": {"names": _XYZ},
    "motion_anchor_ori_b": {"size": 6},
    "actions": {"source": "previous_action"},
}


def recognises(metadata: Mapping[str, str]) -> bool:
    return all(key in metadata for key in _KEYS)


def _numbers(text: str, separator: str = ",") -> float | list[float]:
    numbers = [float(word) for word in text.split(separator)]
    return numbers if len(numbers) > 1 else numbers[0]


def _terms(network: Network, notes: list[str]) -> list[dict[str, Any]]:
    metadata, actions = network.metadata, network.action_size
    joints = metadata["joint_names"].split(",")
    known: dict[str, dict[str, Any]] = _KNOWN_TERMS | {
        "joint_pos": {"names": joints, "offset": _numbers(metadata["default_joint_pos"])},
        "joint_vel": {"names": joints},
    }
    if len(joints) == actions:
        known |= {
            "joint_pos": {"names": "action", "offset": "action"},
            "joint_vel": {"names": "action"},
        }
    commands: dict[str, dict[str, Any]] = {
        "twist": {"names": ["x", "y", "yaw"]},
        "motion": {"size": 2 * len(joints)},
    }
    known["command"] = commands.get(metadata.get("command_names", ""), {})

    terms: list[dict[str, Any]] = [
        {"name": name, **known.get(name, {})} for name in metadata["observation_names"].split(",")
    ]
    for key, field, neutral in (
        ("scale", "scale", 1),
        ("clip", "clip", [-float("inf"), float("inf")]),
        ("history_length", "history", 0),
    ):
        if text := metadata.get(f"observation_terms_{key}"):
            for term, word in zip(terms, text.split(","), strict=True):
                value = int(float(word)) if field == "history" else _numbers(word, ";")
                term |= {} if value == neutral else {field: value}
    terms += [{"name": name, "size": size} for name, size in network.draft.observation_terms[1:]]

    def size(term: dict[str, Any]) -> int:
        like_action = "source" in term or term.get("names") == "action"
        return actions if like_action else int(term.get("size", len(term.get("names", ()))))

    rest = network.observation_size - sum(size(term) * term.get("history", 1) for term in terms)
    unknown = [term for term in terms if not size(term)]
    if len(unknown) == 1 and rest > 0 and rest % unknown[0].get("history", 1) == 0:
        unknown[0]["size"] = rest // unknown[0].get("history", 1)
        notes.append("The last term without names has the size that the others leave. Check it.")
    elif unknown or rest:
        notes.append("The metadata has no sizes. Give each term its size, and its history if any.")
    return terms


def _history(metadata: Mapping[str, str], terms: list[dict[str, Any]]) -> dict[str, Any]:
    """Terms that are not flattened keep an axis for time, and are joined frame by frame."""
    flags = metadata.get("observation_terms_flatten_history_dim")
    words = flags.lower().split(",") if flags else ["true"] * len(terms)
    flattens = {
        word == "true" or (word != "false" and float(word) != 0)
        for term, word in zip(terms, words, strict=False)
        if "history" in term
    }
    if len(flattens) > 1:
        raise ValueError("only some terms have their history flattened")
    layout = "by_term" if True in flattens else "by_frame"
    table = {"length": 1, "layout": layout, "order": "oldest_first", "fill": "first"}
    return {"history": table} if flattens else {}


def _draft_spec(network: Network) -> str:
    """Raises ValueError for metadata that is not as mjlab writes it."""
    metadata = network.metadata
    notes = [
        "From mjlab's metadata, which has three decimals and no period. Add `period = SECONDS`.",
        "Terms are taken by their names: joint_pos is measured from the default pose.",
        "The metadata lacks the runner's clip_actions. If training had clip_actions = 1, add",
        "`raw_clip = [-1, 1]` to [action]. An action term's own clip is low and high there.",
    ]
    action = {
        "names": metadata["joint_names"].split(","),
        "scale": _numbers(metadata["action_scale"]),
        "offset": _numbers(metadata["default_joint_pos"]),
        "extras": {
            name: _numbers(metadata[f"joint_{name}"])
            for name in ("stiffness", "damping")
            if f"joint_{name}" in metadata
        },
    }
    if len(metadata["joint_names"].split(",")) != network.action_size:
        notes.append("Not every joint has an action. Take the others out of [action]'s lists.")
    terms = _terms(network, notes)
    history = _history(metadata, terms)
    header = "".join(f"# {note}\n" for note in notes)
    tables = [tomli_w.dumps({"action": action, **history})]
    tables += [f"[[observation]]\n{tomli_w.dumps(term)}" for term in terms]
    return "\n".join([header, *tables])


def ask_for_spec(network: Network, out: Path, given: Path | None) -> UsageError:
    """Writes a spec beside `out`, and returns the error that says what to do with it."""
    path = out.with_suffix(".spec.toml")
    again = f"td3 import FILE --spec {shlex.quote(str(path))} -o {shlex.quote(str(out))}"
    try:
        text = _draft_spec(network).encode()
        Output(path, "spec", inputs=[given]).write(text)
        advice = f"Wrote {path} from its metadata. Check it, then run: {again}"
    except UsageError:
        advice = f"Left {path} as it is. If that is its spec, run: {again}"
    except ValueError as error:
        advice = f"Its metadata is not as mjlab writes it ({error}), so write a --spec by hand"
    return UsageError(
        "mjlab leaves the action's scale and the default pose out of the graph, so it needs a spec "
        f"that has them. {advice}\nTo keep the bare network, and do that in your own code, pass "
        "--raw"
    )
