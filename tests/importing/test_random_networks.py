"""Random torch networks in every form that td3 reads. The torch module itself is the judge."""

import copy
import random
import re
import warnings

import numpy as np
import pytest
import torch
from graphs import imported, normal
from safetensors.torch import save_file
from torch import nn

from td3_serve._shared.errors import UsageError

OBS = normal(16, 5) * 2
# As --layers has them.
ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "hardswish": nn.Hardswish,
    "leaky_relu:0.2": lambda: nn.LeakyReLU(0.2),
}
OTHERS = {
    "dropout": lambda _: nn.Dropout(),
    "layer_norm": nn.LayerNorm,
    "batch_norm": nn.BatchNorm1d,
    "plain_layer_norm": lambda width: nn.LayerNorm(width, elementwise_affine=False),
    "rms_norm": nn.RMSNorm,
    "prelu": nn.PReLU,
}
OUTPUTS = ([], [], ["tanh"], ["tanh"], ["sigmoid"], ["dropout", "tanh"])


def random_network(seed):
    """The words of its layers, its modules, and the flags of a user who knows nothing more."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    activation, is_uniform = choose.choice(list(ACTIVATIONS)), choose.random() < 0.7
    blocks = []
    for _ in range(choose.randint(1, 3)):
        block = [activation, *choose.sample(list(OTHERS), choose.choice([0, 0, 1, 1, 2]))]
        choose.shuffle(block)
        blocks.append(blocks[0] if blocks and is_uniform else block)
    first = choose.sample(list(OTHERS), choose.random() < 0.2)
    output = choose.choice(OUTPUTS)
    words = [*first, *(w for block in blocks for w in ("linear", *block)), "linear", *output]

    modules, width, widths = [], 5, [2, *(choose.choice([8, 12]) for _ in blocks)]
    for word in words:
        if word == "linear":
            modules.append(nn.Linear(width, width := widths.pop()))
        else:
            make = (ACTIVATIONS | {"sigmoid": nn.Sigmoid}).get(word)
            modules.append(make() if make else OTHERS[word](width))
    network = nn.Sequential(*modules)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        network(torch.tensor(OBS) + 1)  # for BatchNorm's statistics
    flags = {"activation": activation, "output": ",".join(output) or "linear", "bounds": "-9:9"}
    return words, network.eval().requires_grad_(False), flags | {"rescale": False}


class Named(nn.Module):
    """Its modules are attributes, made in another order than that of its forward."""

    def __init__(self, words, network):
        super().__init__()
        self.names = [
            f"{word.partition(':')[0].replace('linear', 'fc')}{i}" for i, word in enumerate(words)
        ]
        for name, module in sorted(zip(self.names, network, strict=True), key=lambda x: x[0][0]):
            self.add_module(name, module)


def nested(words, network):
    starts = [i for i, word in enumerate(words) if word == "linear" and i]
    return nn.Sequential(
        *(nn.Sequential(*network[a:b]) for a, b in zip([0, *starts], [*starts, None], strict=True))
    )


def save(form, words, network, path):
    """Returns the names of the modules, as the file has them."""
    example, state, names = torch.zeros(1, 5), network.state_dict(), range(len(words))
    if form == "state dict":
        torch.save(state, path)
    elif form == "old format":
        torch.save(state, path, _use_new_zipfile_serialization=False)
    elif form == "whole agent":
        torch.save({"actor": dict(state), "critic": state, "step": 1}, path)
        names = [f"actor.{name}" for name in names]
    elif form == "safetensors":
        save_file(state, path)
    elif form == "nested":
        torch.save((whole := nested(words, network)).state_dict(), path)
        names = [name for name, _ in whole.named_modules() if "." in name]
    elif form == "named":
        torch.save((whole := Named(words, network)).state_dict(), path)
        names = whole.names
    elif form == "script":
        torch.jit.script(network).save(path)
    elif form == "trace":
        torch.jit.trace(network, example).save(path)
    elif form == "function":
        torch.jit.trace(lambda x: network(x), example).save(str(path))
    else:
        torch.onnx.export(network, (example,), path, dynamo=form == "dynamo", verbose=False)
    return names


def assert_right(policy, network):
    expected = copy.deepcopy(network).double()(torch.tensor(OBS).double()).clamp(-9, 9)
    np.testing.assert_allclose(policy(OBS), expected, atol=1e-4)


CHECKPOINTS = ["state dict", "old format", "whole agent", "safetensors", "nested", "named"]


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_a_checkpoint_is_right_or_asks_and_then_is_right(tmp_path, form):
    asked = 0
    for seed in range(40):
        words, network, flags = random_network(seed)
        names = save(form, words, network, file := tmp_path / "saved")
        try:
            policy = imported(file, **flags)
        except UsageError as error:
            asked += 1
            (template,) = re.findall(r"--layers (\S*linear\S*)", str(error))
            if "=" in template:
                pairs = zip(names, words, network, strict=True)
                words = [
                    f"{n}={word}" if module.state_dict() else word for n, word, module in pairs
                ]
            policy = imported(file, **flags, layers=",".join(words))
        assert_right(policy, network)
    assert 5 < asked < 35, "both ways were taken"


@pytest.mark.parametrize("form", ["script", "trace", "function", "onnx", "dynamo"])
def test_a_graph_is_right_without_a_question(tmp_path, form):
    for seed in range(2 if form == "dynamo" else 12):
        words, network, _ = random_network(seed)
        if form == "onnx" and "rms_norm" in words:
            continue  # which this exporter lacks
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save(form, words, network, tmp_path / "saved")
        assert_right(imported(tmp_path / "saved", bounds="-9:9", rescale=False), network)
