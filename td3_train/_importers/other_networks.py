"""The networks behind a spec's terms: encoders in files of their own, and the source's outputs."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, UsageError
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.formats import read_source
from td3_train._importers.options import Options
from td3_train._spec.network import Network
from td3_train._spec.schema import Spec


def encoder_files(spec: Spec, path: Path | None) -> dict[str, Path]:
    """By their terms' names. They lie beside the spec."""
    folder = path.parent if path else Path()
    return {t.name: folder / t.source_name for t in spec.observation if t.source_kind == "network"}


def _encoder(path: Path) -> Network:
    try:
        network = read_source(_core.read_file(path), path, Options(), {})
        if isinstance(network, StoredActor):
            raise UsageError("it is a checkpoint, which has no graph")
    except UsageError as error:  # its questions are about flags, which are the policy's
        raise UsageError(
            f"the encoder {path} leaves something open. Import it by itself first, and name that "
            f"file in the spec: {error}".replace("FILE", "ENCODER")
        ) from None
    except (_core.Error, PolicyError) as error:
        raise PolicyError(f"the encoder {path}: {error}") from None
    return network


def other_networks(
    spec: Spec, options: Options, read: Callable[[Options], Network]
) -> dict[str, Network]:
    """By their terms' names. `read` reads the source again."""
    networks = {name: _encoder(path) for name, path in encoder_files(spec, options.spec).items()}
    for term in (term for term in spec.observation if term.source_kind == "output"):
        with redirect_stderr(io.StringIO()):  # what the source has was said the first time
            networks[term.name] = read(replace(options, action_output=term.source_name))
    return networks
