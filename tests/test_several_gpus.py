"""Several GPUs. Fake tensors on eight devices catch a value that reaches the wrong one."""

import dataclasses
import functools
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ktserve.kernels.matrices import Matrix, MatrixShape
from ktserve.loading import loader
from ktserve.logs import Progress
from ktserve.operators.runtime import Runtime
from ktserve.planning.meta_model import build_meta_model
from ktserve.planning.plan import make_plan
from ktserve.settings import Settings
from tests import models
from tests.devices import machine
from tests.test_attention import make_batch
from tests.watching import Watched, errors_against_transformers

ALIAS = "ktransformers.operators."


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name) for f in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class FakeGpu:
    """Kernels that only check where their operands are. A CPU build cannot even fake `cuda`."""

    def __init__(self, name):
        self.device = torch.device(name.replace("cuda", "meta"))
        self.finish_loading = self.load_experts = self.add_layer = lambda _: None
        self.store, self.beside = self, functools.cache
        self.load_matrix_in_ram = self.load_matrix
        shapes = {
            "embed": lambda table, ids, _: (len(ids), table.shape.columns),
            "linear": lambda matrices, _, x: (len(x), sum(m.shape.rows for m in matrices)),
            "activate": lambda x, _: (len(x), x.shape[1] // 2),
            "attention": lambda layer, _, x: (len(x), layer.query_heads * layer.head_dim),
            "latent_attention": lambda layer, _, x, *__: (len(x), layer.value_up.shape.rows),
            "delta_net": lambda layer, _, x, __: (len(x), x.shape[1] - layer.filter.shape[1]),
        }
        shapes |= dict.fromkeys(
            ["add_and_norm", "normalise", "add_gated", "_route"], lambda x, *_: x.shape
        )
        shapes |= dict.fromkeys(["experts", "run"], lambda _, x, *__: x.shape)
        for method, shape in shapes.items():
            setattr(self, method, lambda *operands, shape=shape: self._call(shape, operands))

    def _call(self, shape, operands):
        assert {tensor.device for tensor in tensors_in(operands)} == {self.device}
        return self.zeros(shape(*operands), torch.float32)

    def zeros(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def load_matrix(self, tensor):
        return Matrix(MatrixShape.of(tensor), self.zeros([1], torch.uint8))

    def route(self, *operands):
        return self._route(*operands).long(), self._route(*operands)


def run_on_fake_gpus(monkeypatch, folder, rules):
    (folder / "rules.yaml").write_text(rules)
    settings = Settings(model_path=str(folder), optimize_config_path=str(folder / "rules.yaml"))
    plan = make_plan(settings, machine(8), build_meta_model(settings, folder, machine(8)))
    gpus = {name: FakeGpu(name) for name in plan.budgets if name != "cpu"}
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode():
        runtime = Runtime(
            FakeGpu("cpu"), gpus, gpus, None, plan.pool_pages, 16, 2, torch.zeros(8, 16)
        )
        monkeypatch.setattr(loader, "_make_runtime", lambda _: runtime)
        model = loader.load_model(plan, Progress(), owns_thread=False)
        batch = make_batch([range(1), range(5)], [[0], [1]], model.kernels.device)
        assert model.head(model.trunk(batch)).shape == (6, models.VOCABULARY)
    return model


def rule(name, device, kind="default", **kwargs):
    kwargs["generate_device"] = device
    return f"- {{match: {{name: '{name}'}}, replace: {{class: {kind}, kwargs: {kwargs}}}}}\n"


@pytest.fixture(scope="module", params=["deepseek-v3", "qwen3-next", "minimax"])
def folder(request, tmp_path_factory):
    return models.write_tiny_safetensors(tmp_path_factory.mktemp("gpus"), request.param).folder


@pytest.mark.parametrize("transfers", [{}, {1: "cuda:1"}, {0: "cuda:9", 30: "cuda:3"}])
def test_a_file_edited_for_other_gpus_uses_only_those(monkeypatch, folder, transfers):
    rules = rule("^model$", "cuda", f"{ALIAS}models.KDeepseekV2Model", transfer_map=transfers)
    for layer, gpu in enumerate(["cuda:2", "cuda:3"]):
        rules += rule(rf"layers\.{layer}\.\w+_attn$", gpu, f"{ALIAS}attention.KDeepseekV2Attention")
    model = run_on_fake_gpus(monkeypatch, folder, rules + rule("embed_tokens", "cpu"))
    assert set(model.plan.budgets) == {"cpu", "cuda:2", "cuda:3"}
    assert [stage.kernels.device.index for stage in model.stages] == [2, 3]


@pytest.mark.parametrize("seed", range(6))
def test_any_module_may_be_on_any_device(monkeypatch, folder, seed):
    rng, settings = random.Random(seed), Settings(model_path=str(folder))
    paths = [
        p.path for p in build_meta_model(settings, folder, machine(1)).placements if p.is_called
    ]
    devices = ["cpu", "cuda", *(f"cuda:{n}" for n in range(8))]
    rules = [
        rule(
            f"^{path}$",
            rng.choice(devices),
            f"{ALIAS}gate.KMoEGate",
            out_device=rng.choice(devices),
        )
        for path in rng.sample(paths, len(paths) * 2 // 3)
    ]
    assert not run_on_fake_gpus(monkeypatch, folder, "".join(rules)).stages


def test_each_device_records_its_own_layers(monkeypatch, tiny_granite, tmp_path, caplog):
    rules = rule("^model$", "cuda", f"{ALIAS}models.KDeepseekV2Model", transfer_map={1: "cpu"})
    (tmp_path / "rules.yaml").write_text(rules + rule("lm_head", "cuda:0") + rule("nothing", "cpu"))
    flags = {"optimize_config_path": tmp_path / "rules.yaml", "gpu_experts": 1}
    engine, prompt = Watched(monkeypatch, tiny_granite, "gpu", **flags), models.random_tokens(0, 3)
    assert [list(s.units) for s in engine.llm._engine.model.stages] == [[0, 1], [2, 3], [4]]
    assert max(errors_against_transformers(tiny_granite, prompt, *engine.run(prompt, 3))) < 5e-3
    assert "eagerly" not in caplog.text
    assert "rules.yaml:3: this rule matched no module" in caplog.text
