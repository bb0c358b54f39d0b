"""A policy as a TorchScript file with the same contract, made from the native runner's plan."""

import io
import re
import warnings

import onnx
import torch

from td3_serve import _core
from td3_serve._runtime.backends import torchscript_archive as archive
from td3_serve._shared.errors import UsageError
from td3_train._exporters.contract import read_entries
from td3_train._exporters.torch_plan import TorchProgram


def _compiled(program: TorchProgram) -> bytes:
    # A new class each time, or torch would share one `forward` among policies of the same form.
    module = type("Policy", (torch.nn.Module,), {})().eval()
    for name, values in program.constants.items():
        module.register_buffer(name, torch.from_numpy(values))
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        script = torch.jit.script(module)
        # A saved file's `torch` is the namespace of operators, of which the module has only some.
        script.define(program.source.replace("torch.", "torch.ops.aten."))
        torch.jit.save(script, file)
    return file.getvalue()


def _reproducible(entries: dict[str, bytes]) -> dict[str, bytes]:
    """Without local paths, and without the number that torch adds to a class name met before."""
    result = {"version": entries.get("version") or entries[".data/version"]}
    for name, content in archive.computing_entries(entries).items():
        if name.endswith((".py", ".pkl")):
            content = re.sub(rb"__torch__[\w.]*(?=[.\n]Policy)", b"__torch__", content)
        result["code/__torch__.py" if name.startswith("code/") else name] = content
    return result


def to_torchscript(model: onnx.ModelProto) -> bytes:
    """`model` is a sealed policy."""
    try:
        plan = _core.PolicyFile(model.SerializeToString()).plan()
    except _core.Unsupported as error:
        raise UsageError(
            f"TorchScript has only the native operators, and {error}. Export to .onnx"
        ) from None
    entries = _reproducible(archive.unpack(_compiled(TorchProgram(plan))))
    contract = read_entries(model)
    contract["td3.checksum"] = _core.checksum(archive.canonical_form(entries), contract)
    return archive.pack(entries | {f"extra/{key}": text.encode() for key, text in contract.items()})
