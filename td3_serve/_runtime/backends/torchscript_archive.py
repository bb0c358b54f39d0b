"""A TorchScript file as named entries, read and checked without torch.

Such a file is a program, and torch would let it read and write files. So its source may only
call known tensor functions and check sizes, without loops, and its data may only build tensors.
"""

import ast
import io
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable

from td3_serve._shared.errors import PolicyError

MAX_BYTES = 256 << 20
MAX_ENTRIES = 10_000
_MAX_SOURCE_BYTES = 1 << 20
_CONTRACT = "extra/td3."

# All that an export calls, in this release or an earlier one.
_FUNCTIONS = {
    *("_convolution", "abs", "acos", "acosh", "add", "addmm", "amax", "amin", "asin", "asinh"),
    *("atan", "atanh", "cat", "clamp", "clone", "conv1d", "conv2d", "cos", "cosh", "div", "elu"),
    *("eq", "erf", "erfc", "exp", "expand", "expm1", "flatten", "floor", "fmod", "gather", "ge"),
    *("gelu", "gt", "layer_norm", "le", "leaky_relu", "linear", "log", "log1p", "logical_and"),
    *("lt", "matmul", "maximum", "mean", "minimum", "mul", "narrow", "ne", "neg", "permute", "pow"),
    *("prod", "reciprocal", "relu", "remainder", "reshape", "round", "select", "selu", "sigmoid"),
    *("silu", "sin", "sinh", "size", "slice", "softmax", "softplus", "sqrt", "squeeze", "sub"),
    *("sum", "t", "tan", "tanh", "to", "trunc", "unsqueeze", "where"),
}
_CALLS = {"ops.prim.RaiseException", *(f"torch.{name}" for name in _FUNCTIONS)}
_SYNTAX = (
    *(ast.Module, ast.ClassDef, ast.FunctionDef, ast.arguments, ast.arg, ast.Return),
    *(ast.Assign, ast.AnnAssign, ast.Call, ast.keyword, ast.Attribute, ast.Name, ast.Subscript),
    *(ast.Constant, ast.List, ast.Tuple, ast.UnaryOp, ast.USub, ast.Load, ast.Store),
    *(ast.If, ast.Pass, ast.Expr),
)
_DATA_NAMES = re.compile(
    r"__torch__(?!\.torch\.classes)[\w.]* \w+|torch (\w+Storage|device)|collections OrderedDict"
    r"|torch\._utils _rebuild_tensor_v2|torch\.jit\._pickle (build_[a-z]+list|restore_type_tag)"
)


def unpack(data: bytes) -> dict[str, bytes]:
    """The entries by name, without the folder that holds them all."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if len(members) > MAX_ENTRIES or sum(m.file_size for m in members) > MAX_BYTES:
                raise PolicyError(
                    f"the archive is past the limit of {MAX_ENTRIES} entries or {MAX_BYTES} bytes"
                )
            return {m.filename.split("/", 1)[-1]: archive.read(m) for m in members}
    except PolicyError:
        raise
    except Exception as error:  # zipfile passes on what each decompressor raises
        raise PolicyError(
            f"the archive is truncated or damaged ({error}). Copy or export it again"
        ) from None


def pack(entries: dict[str, bytes]) -> bytes:
    """The same entries always give the same bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in sorted(entries):
            archive.writestr(zipfile.ZipInfo(f"policy/{name}"), entries[name])
    return file.getvalue()


def metadata(entries: dict[str, bytes]) -> dict[str, bytes]:
    """The contract's entries, which are torch's "extra files"."""
    return {n.removeprefix("extra/"): v for n, v in entries.items() if n.startswith(_CONTRACT)}


def computing_entries(entries: dict[str, bytes]) -> dict[str, bytes]:
    """The entries that decide what the module computes: no contract, and no debugging aids."""
    kept = re.compile(r"code/.*\.py|(data|constants)(\.pkl|/\d+)|byteorder")
    return {name: value for name, value in entries.items() if kept.fullmatch(name)}


def canonical_form(entries: dict[str, bytes]) -> bytes:
    """What the checksum covers, besides the contract."""
    parts = (
        p for name, v in sorted(computing_entries(entries).items()) for p in (name.encode(), v)
    )
    return b"".join(struct.pack("<Q", len(part)) + part for part in parts)


def vet(entries: dict[str, bytes], vet_source: Callable[[bytes], None] | None = None) -> None:
    """Refuse an archive that could do more than compute tensors.

    A caller that only loads the module, and never runs it, may give a check of its own.
    """
    for name, content in entries.items():
        try:
            if name.startswith("code/") and not name.endswith(".debug_pkl"):
                (vet_source or _vet_source)(content)
            elif name in ("data.pkl", "constants.pkl", "traced_inputs.pkl"):
                _vet_data(content)
            elif not re.fullmatch(
                r"(extra|\.data|data|constants|code|traced_inputs)/.*|version|byteorder", name
            ):
                raise ValueError("it is no part of a policy")
        except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
            raise PolicyError(
                f"td3 runs no code from a file, and refuses {name!r}: {error}"
            ) from None


def _vet_source(source: bytes) -> None:
    if len(source) > _MAX_SOURCE_BYTES:
        raise ValueError(f"it is longer than the limit of {_MAX_SOURCE_BYTES} bytes")
    # In plain ASCII without comments, Python's parser and torch's see the same program.
    if not re.fullmatch(rb'[\w \n.,:=()\[\]">+-]*', source):
        raise ValueError("it has characters that torch does not write")
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, _SYNTAX):
            raise ValueError(f"it has a {type(node).__name__} statement")
        if isinstance(node, ast.FunctionDef) and node.name != "forward":
            raise ValueError(f"it defines {node.name}")
        is_assigned = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if is_assigned and (name := ast.unparse(node)) in ("torch", "ops"):
            raise ValueError(f"it redefines {name}")
        if isinstance(node, ast.Call) and (called := ast.unparse(node.func)) not in _CALLS:
            raise ValueError(f"it calls {called}")


def _vet_data(data: bytes) -> None:
    for opcode, argument, _ in pickletools.genops(data):  # lists the opcodes; runs none
        names_code = opcode.name in ("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4")
        if names_code and not _DATA_NAMES.fullmatch(str(argument)):
            raise ValueError(f"it refers to {argument}")
