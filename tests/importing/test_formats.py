"""A format that td3 does not read is named, with the way to one that it does."""

import io
import re
import shlex
import sys
import textwrap
import zipfile

import numpy as np
import pytest
import torch
from graphs import imported, normal
from programs import output_of

from td3_serve import Policy, PolicyError


def keras_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as opened:
        opened.writestr("metadata.json", '{"keras_version": "3.16.0"}')
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\x20\0\0\0TFL3\0\0", "TensorFlow Lite"),
        (b'\x89HDF\r\n\x1a\n model_config "DTypePolicy"', "Keras model.*import sys, keras"),
        (b"\x89HDF\r\n\x1a\n", "HDF5 file.*without a model"),
        (keras_archive(), "Keras model"),
        (b"\x80\x04\x95\0\0\0\0\0\0\0\0\x8c%brax.training.acme", "Brax.*jax2onnx"),
        (b"\x80\x04\x95\0\0\0\0\0\0\0\0\x8c\x0ejax._src.array", "JAX"),
        (b"\x14\0\0\0ORTM\0\0", "ONNX Runtime's own format"),
        (b"7767517\n3 3\n", "ncnn"),
    ],
)
def test_a_file_is_named_by_its_content(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(PolicyError, match=f"(?s){words}"):
        imported(tmp_path / "file")
    with pytest.raises(PolicyError, match=f"(?s){words.partition('.*')[0]}.*td3 import"):
        Policy(tmp_path / "file")


@pytest.mark.parametrize(
    ("mark", "words"), [("saved_model.pb", "SavedModel"), ("5/_CHECKPOINT_METADATA", "Brax")]
)
def test_a_folder_is_named_by_its_files(tmp_path, mark, words):
    (file := tmp_path / "folder" / mark).parent.mkdir(parents=True)
    file.touch()
    with pytest.raises(PolicyError, match=words):
        imported(tmp_path / "folder")


def test_the_line_for_an_exported_program_converts_it_with_dynamo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, rows = torch.nn.Linear(3, 2).eval(), normal(4, 3)
    program = torch.export.export(module, (torch.zeros(1, 3),))
    torch.export.save(program, file := tmp_path / "my actor.pt2")
    with pytest.raises(PolicyError, match=r"torch\.export") as caught:
        imported(file)
    (line,) = re.findall(r"^ +python (.*)", str(caught.value), re.M)
    output_of(sys.executable, *shlex.split(line))
    expected = module(torch.tensor(rows)).detach()
    np.testing.assert_allclose(imported(tmp_path / "policy.onnx")(rows), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_lines_for_a_pickled_module_convert_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, rows = torch.nn.Linear(3, 2), normal(4, 3)
    torch.save(module, tmp_path / "it's.pth")
    with pytest.raises(PolicyError, match="runs no code") as caught:
        imported(tmp_path / "it's.pth")
    lines = textwrap.dedent(str(caught.value).split("\n\n")[1])
    exec(lines, {"torch": torch, "observation_size": 3})
    expected = module(torch.tensor(rows)).detach()
    np.testing.assert_allclose(imported(tmp_path / "actor.pt")(rows), expected, atol=1e-6)
