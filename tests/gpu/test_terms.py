"""A batch as a dict of terms that are on the GPU."""

import numpy as np
import pytest
import torch
from gpus import skip_unless_there
from graphs import amplifier, normal

from td3_serve import Policy, UsageError


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_terms_bind_by_name_and_stay_on_the_gpu(device, tmp_path, backend):
    skip_unless_there(backend, device)
    policy, rows = Policy(amplifier(tmp_path, 2).path, backend, "cuda"), normal(5, 3)
    tensor = torch.tensor(rows, device=device)
    actions = policy({"foot": tensor[:, 2].double(), "leg": tensor[:, :2]})
    assert actions.device == device
    np.testing.assert_array_equal(actions.cpu(), 2 * rows)
    with pytest.raises(UsageError, match="observation 'foot' is on cpu, and the policy on cuda:0"):
        policy({"foot": rows[:, 2], "leg": tensor[:, :2]})
