"""Recognises a file by its content, and reads it."""

from pathlib import Path

from td3_serve._runtime.backends import torchscript_archive
from td3_serve._shared.errors import PolicyError, UsageError, listing
from td3_serve._shared.file_kinds import file_kind
from td3_train._exporters.contract import read_entries
from td3_train._importers import checkpoints, conversions
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.onnx_file import read_model
from td3_train._importers.onnx_source import read_graph
from td3_train._importers.options import Options, Sizes
from td3_train._importers.ports import at_one_row
from td3_train._importers.sealed import read_sealed
from td3_train._importers.torchscript import read_torchscript
from td3_train._spec.network import Network


def _archive(data: bytes, path: Path, options: Options, sizes: Sizes) -> Network | StoredActor:
    entries = torchscript_archive.unpack(data)
    if {"data", "policy.pth"} <= entries.keys():
        return checkpoints.read_sb3(entries, path, options.scaler_file)
    if torchscript_archive.metadata(entries):
        raise UsageError("this is a policy file already. For ONNX, export again from its run")
    if "constants.pkl" in entries:
        return read_torchscript(entries, options, sizes)
    if "data.pkl" in entries:
        return checkpoints.read_pickle(data, path, options.scaler_file)
    raise PolicyError(
        f"it is a zip archive of {listing(entries, 4)}, and neither a torch checkpoint, "
        "TorchScript "
        "nor a Stable-Baselines3 model"
    )


def read_source(data: bytes, path: Path, options: Options, sizes: Sizes) -> Network | StoredActor:
    """A Network where the file has a graph; a StoredActor where it has only weights."""
    kind = file_kind(data)
    if advice := conversions.for_file(kind, data):
        raise PolicyError(advice)
    if data.startswith(b"PK\x03\x04"):
        return _archive(data, path, options, sizes)
    if data[8:9] == b"{" and data[4:8] == bytes(4):
        return checkpoints.read_safetensors(data, path, options.scaler_file)
    if data.startswith(b"\x80"):  # as d3rlpy saves, and torch did before 1.6
        return checkpoints.read_pickle(data, path, options.scaler_file)
    if kind and kind.advice:
        raise PolicyError(f"it is {kind.name}. {kind.advice}")
    model = read_model(data, path.parent)
    if read_entries(model):
        return read_sealed(model, options)
    return read_graph(at_one_row(model, options, sizes), options)[0]
