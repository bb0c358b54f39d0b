"""Compiles a function of tensors for this processor with AOTInductor, and keeps the result."""

import hashlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from td3_train._learn.products import Product, processor, replacements

Compiled = Callable[[list[Tensor]], Any]

_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "aot_inductor.compile_wrapper_opt_level": "O1",
    "memory_planning": True,
}


def cache_folder() -> Path:
    """Beside torch's other caches, so TORCH_HOME moves it."""
    return Path(torch.hub.get_dir()).with_name("td3")


def compile_function(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    product: Product | None,
    on_compiling: Callable[[], object],
) -> Compiled:
    """It may change its inputs in place. Later ones must have the same shapes and strides."""
    from torch._inductor import aoti_load_package
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, replacements(product), tracing_mode="fake")(*inputs)
    shapes = [(each.shape, each.stride(), each.dtype) for each in inputs]
    facts = graph.code, shapes, _OPTIONS, torch.__version__, torch.get_num_threads(), processor()
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    file = cache_folder() / f"{name}.pt2"
    with ExitStack() as stack:
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))  # a sweep's trials want one
            tempfile.TemporaryFile(dir=file.parent).close()
        except OSError:  # the cache cannot be written, as in a container without a home
            if not _is_whole(file):
                file = Path(stack.enter_context(tempfile.TemporaryDirectory()), file.name)
        if not _is_whole(file):
            on_compiling()
            _compile(graph, inputs, file)
        return aoti_load_package(str(file)).loader.run


def _is_whole(file: Path) -> bool:
    """torch's loader checks no CRC, and would run damaged machine code."""
    try:
        with zipfile.ZipFile(file) as package:
            return package.testzip() is None
    except Exception:  # zipfile raises many kinds, by where the damage is
        return False


def _compile(graph: torch.nn.Module, inputs: Sequence[Tensor], file: Path) -> None:
    from torch._inductor import aoti_compile_and_package, list_options

    options = {name: value for name, value in _OPTIONS.items() if name in list_options()}
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about its own code
        program, partial = torch.export.export(graph, tuple(inputs)), Path(scratch, file.name)
        aoti_compile_and_package(program, package_path=str(partial), inductor_configs=options)
        partial.replace(file)
