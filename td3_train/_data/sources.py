"""What `--data` names: arrays in a file, a Minari dataset, a runner's recording or a ROS bag."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from td3_serve._ros.bags import bag_at
from td3_serve._shared.errors import UsageError
from td3_serve._shared.file_kinds import RECORDING_MAGIC
from td3_serve._shared.libraries import require
from td3_train._arrays import HOST
from td3_train._data import bags, data_checks
from td3_train._data.datasets import is_column, read_transitions
from td3_train._data.recordings import Reward, recorded_transitions, with_rewards
from td3_train._envs.batch import Steps
from td3_train._envs.interface import EnvFacts, Interface
from td3_train._envs.spaces import leaves

_MINARI = "minari:"
_HDF5 = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class Log:
    """Arrays by their names in the source, before they are held against an env."""

    source: Path
    arrays: Mapping[str, Any]
    # What the source says of the env that it is from.
    spaces: tuple[Space[Any], Space[Any]] | None = None
    facts: EnvFacts = field(default_factory=EnvFacts)
    # Gives the arrays in an env's order, for a source that names its columns.
    arrange: Callable[[Interface, Reward | None], Mapping[str, Any]] | None = None
    needs_reward: bool = False

    def steps(
        self, interface: Interface, reward: Reward | None = None, strict: bool = False
    ) -> Steps:
        """With `strict`, and in any format but .npz, actions outside the space are refused."""
        try:
            arrays = self.arrange(interface, reward) if self.arrange else self.arrays
            steps = read_transitions(arrays, interface)
            data_checks.expect_observations_within(steps, interface)
            if strict or self.source.suffix.lower() != ".npz":
                data_checks.expect_actions_within(steps, interface)
            if self.spaces:
                data_checks.expect_actions_covered(self.spaces[1], interface)
        except UsageError as error:
            raise UsageError(f"{self.source}: {error}") from None
        return data_checks.without_resets(steps, self.source)


def is_minari(source: Path) -> bool:
    return str(source).startswith(_MINARI)


def absolute(source: Path) -> Path:
    return source if is_minari(source) else source.absolute()


def _expect_room(size: int) -> None:
    if size > HOST.free_memory():
        raise UsageError(f"its arrays take {size / 1e9:,.1f} GB, more than is free")


def _npz(path: Path) -> Log:
    try:
        with zipfile.ZipFile(path) as archive:
            _expect_room(sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            return Log(path, {name: arrays[name] if is_column(name) else None for name in arrays})
    except UsageError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise UsageError(
            f"it is not a whole .npz file of plain arrays ({error}), HDF5, a recording or a bag. "
            "Save it with numpy.savez"
        ) from None


def _hdf5(path: Path) -> Log:
    require("h5py")
    import h5py

    try:
        with h5py.File(path, "r") as file:
            names: list[str] = []
            file.visit(names.append)  # which follows no link to another file
            found = {name: file[name] for name in names}
            stored = {n: x for n, x in found.items() if isinstance(x, h5py.Dataset) and x.shape}
            wanted = {name: each for name, each in stored.items() if is_column(name)}
            _expect_room(sum(each.nbytes for each in wanted.values()))
            if not wanted and any(name.startswith("episode_") for name in stored):
                raise UsageError("it is part of a Minari dataset. Give that as minari:ID")
            return Log(path, dict.fromkeys(stored) | {n: each[()] for n, each in wanted.items()})
    except OSError as error:
        raise UsageError(f"it is not a whole HDF5 file ({error})") from None


def _minari(source: Path) -> Log:
    require("minari", "h5py")
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    name = str(source).removeprefix(_MINARI)
    if not (folder := get_dataset_path(name) / "data").is_dir():
        raise UsageError(
            f"there is no such dataset in {folder.parent}. Try `minari download {name}`"
        )
    columns: dict[str, list[Any]] = {}
    try:
        if not MinariStorage.read_raw_metadata(folder).keys() >= {
            "observation_space",
            "action_space",
        }:
            raise UsageError(
                "it does not state its spaces, so Minari would run the code that it names"
            )
        dataset = minari.load_dataset(name)
        for episode in dataset.iterate_episodes():
            parts = {"reward": episode.rewards, "terminated": episode.terminations}
            parts["truncated"] = np.append(episode.truncations[:-1], ~episode.terminations[-1:])
            parts |= leaves(episode.actions, "action")
            for term, rows in leaves(episode.observations, "obs"):
                parts |= {term: rows[:-1], f"next_{term}": rows[1:]}
            for key, rows in parts.items():
                columns.setdefault(key, []).append(rows)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise UsageError(f"Minari cannot read it: {error}") from None
    arrays = {key: np.concatenate(parts) for key, parts in columns.items()}
    return Log(source, arrays, (dataset.observation_space, dataset.action_space))


def read_log(source: Path, topics: Sequence[str] = (), has_env: bool = True) -> Log:
    try:
        if is_minari(source):
            return _minari(source)
        if bag := bag_at(source):
            spaces, facts = (None, EnvFacts()) if has_env else bags.described(bag, topics)
            return Log(source, {}, spaces, facts, partial(bags.transitions, bag, topics), True)
        with source.open("rb") as file:
            start = file.read(8)
        if start == RECORDING_MAGIC:
            arrays, facts = recorded_transitions(source)
            return Log(source, arrays, None, facts, partial(with_rewards, arrays, facts), True)
        # An HDF5 file may begin with a block of the user's own.
        is_hdf5 = start == _HDF5 or source.suffix.lower() in (".h5", ".hdf5")
        return _hdf5(source) if is_hdf5 else _npz(source)
    except UsageError as error:
        raise UsageError(f"{source}: {str(error).removeprefix(f'{source}: ')}") from None
