import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

# Triton reads this when kernels are defined, so it has to be set before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# scripts/sanitize builds its own copy of the extension.
if folder := os.environ.get("KTSERVE_NATIVE_FOLDER"):
    [library] = Path(folder).glob("_native*.so")
    spec = importlib.util.spec_from_file_location("ktserve.kernels.cpu._native", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

from ktserve.kernels.cpu.extension import native
from tests import commands, devices, models


@pytest.fixture(params=[*native.usable_levels(), "gpu"])
def kernels(request):
    """Every implementation of the kernel interface that this machine can run."""
    if request.param == "gpu":
        return devices.gpu_kernels()
    return devices.cpu_kernels(request.param)


@pytest.fixture
def command(monkeypatch, capsys):
    return partial(commands.run_command, monkeypatch, capsys)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """The hub's cache stays where it is, as huggingface_hub has looked it up already."""
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return models.write_tiny_gguf(tmp_path_factory.mktemp("tiny-gguf"))


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return models.write_tiny_safetensors(tmp_path_factory.mktemp("tiny-granite"), "granite")
