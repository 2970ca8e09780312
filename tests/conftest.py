import os

import pytest
import torch

# Triton reads this when kernels are defined, so it has to be set before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from ktserve.kernels.cpu.extension import native
from tests import devices, models


@pytest.fixture(params=[*native.usable_levels(), "gpu"])
def kernels(request):
    """Every implementation of the kernel interface that this machine can run."""
    if request.param == "gpu":
        return devices.gpu_kernels()
    return devices.cpu_kernels(request.param)


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return models.write_tiny_gguf(tmp_path_factory.mktemp("tiny-gguf"))


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return models.write_tiny_safetensors(tmp_path_factory.mktemp("tiny-granite"), "granite")
