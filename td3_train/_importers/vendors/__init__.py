"""Vendors' deploy configs. Each reader only translates its YAML into our spec."""

from pathlib import Path
from typing import Any

from td3_serve._shared.errors import UsageError, listing
from td3_train._importers.vendors import rl_sar, unitree_gym, unitree_lab
from td3_train._importers.vendors.translation import Translation
from td3_train._importers.vendors.yaml_file import read_yaml

_READERS = (
    (unitree_lab.recognises, unitree_lab.translate),
    (unitree_gym.recognises, unitree_gym.translate),
    (rl_sar.recognises, rl_sar.translate),
)


def translate(path: Path, model: Any) -> Translation:
    """`model` is the robot's in MuJoCo, or None."""
    config = read_yaml(path)
    for recognises, translate_it in _READERS:
        if recognises(config):
            try:
                return translate_it(config, path, model)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
    raise UsageError(
        f"{path} has the keys {listing(config, 5)}, and is no deploy config of unitree_rl_lab, "
        "unitree_rl_mjlab, unitree_rl_gym or rl_sar. Write a spec in TOML (docs/spec.md)"
    )
