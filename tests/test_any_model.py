"""Architectures that no family file names, served through their own forward."""

import inspect
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from ktserve.errors import StartupError
from ktserve.operators import Embedding, Linear
from ktserve.operators.base import Mixer
from ktserve.operators.looped_experts import LoopedExperts
from ktserve.planning.empty_model import build_empty_model
from ktserve.planning.meta_model import build_meta_model
from ktserve.rules.families import family_of
from ktserve.settings import Settings
from tests import models
from tests.architectures import architectures, tiny_config, write_tiny
from tests.devices import HAS_GPU, machine, on_a_gpu
from tests.test_checkpoints import write_gguf
from tests.test_families import assert_logprobs_match, assert_matches
from tests.test_several_gpus import run_on_fake_gpus
from tests.watching import Watched

ARCHITECTURES = {kind: name for kind, name in architectures().items() if not family_of(name)}
# Those of transformers 5.27. One that a later release adds may be served or refused.
SERVED = set(
    """afmoe aria axk1 beam cohere2_moe deepseek_ocr2 dots1 ergo ernie4_5_moe exaone_moe flex_olmo
    flint glm4v_moe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 kolibri1 laguna
    longcat_flash mellum mimo_v2_flash minicpm5_moe mistral4 muse_spark olmoe phimoe
    ernie4_5_vl_moe solar_open step3p7""".split()  # noqa: SIM905
)


def write(folder, kind):
    return write_tiny(folder, tiny_config(kind, ARCHITECTURES[kind]))


def plan(folder, quantisation=None, **flags):
    settings = Settings(model_path=str(folder), **flags)
    return build_meta_model(settings, folder, machine(1), quantisation)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_matches_transformers_or_is_refused_by_module(monkeypatch, tmp_path, kind, caplog):
    config = tiny_config(kind, ARCHITECTURES[kind])
    if kind not in SERVED:
        config.save_pretrained(tmp_path)
        try:
            build_empty_model(tmp_path / "config.json")
        except StartupError as error:
            assert re.search(r"is not supported: ([\w.]+|the model) \(\w+\) ", str(error))
            return
    engine = assert_matches(monkeypatch, write_tiny(tmp_path, config), chunk_size=16)
    meta_model = engine.llm._engine.model.plan.meta_model
    assert isinstance(meta_model.model.model.embed_tokens, Embedding)
    assert len(meta_model.operators(Linear)) > 3 * len(meta_model.model.model.layers)
    assert bool(meta_model.operators(LoopedExperts)) == ("run one by one" in caplog.text)
    assert bool(meta_model.operators(LoopedExperts)) == (kind in ("ergo", "muse_spark"))
    assert "runs its own forward" in caplog.text


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, as the interpreter takes minutes for each")
@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind in SERVED])
def test_on_the_gpu(monkeypatch, tmp_path, kind):
    config = tiny_config(kind, ARCHITECTURES[kind])
    if kind == "phimoe":  # Its weights jump where two scores are this far apart.
        config.router_jitter_noise = 0.0
    assert_matches(monkeypatch, write_tiny(tmp_path, config), "gpu")


def cache_as_halves(monkeypatch, reference):
    """As we do. Mistral 4's queries grow with the position, and magnify that rounding."""
    source = inspect.getmodule(reference)
    attend = source.eager_attention_forward

    def rounded(module, queries, keys, values, *args, **kwargs):
        return attend(module, queries, keys.half().float(), values.half().float(), *args, **kwargs)

    monkeypatch.setattr(source, "eager_attention_forward", rounded)


@pytest.mark.parametrize("device", ["cpu", *on_a_gpu("gpu")])
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() & {"mistral4", "step3p7"}))
def test_batches_chunks_and_prefix_hits(monkeypatch, tmp_path, kind, device):
    model = write(tmp_path, kind)
    cache_as_halves(monkeypatch, model.reference)
    engine = Watched(monkeypatch, model, device, chunk_size=27, gpu_experts=1)
    prompts = [models.random_tokens(10 + n, 40 + 7 * n) for n in range(3)]
    options = {"max_tokens": 5, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    for least_cached in (0, 32):
        runs = engine.run_together(prompts, **options)
        for prompt, (done, logits) in zip(prompts, runs, strict=True):
            assert_logprobs_match(model, prompt, done, logits, device)
            assert done.cached_tokens >= least_cached
            prompt += [*done.tokens, 5, 6]


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_layers_on_several_gpus(monkeypatch, tmp_path):
    write(tmp_path, "mimo_v2_flash")
    model = run_on_fake_gpus(monkeypatch, tmp_path, "[]")
    assert len({mixer.step_device for mixer in model.plan.meta_model.operators(Mixer)}) == 4


def test_bfloat16_files_lose_no_precision_in_the_models_own_code(monkeypatch, tmp_path):
    model = write(tmp_path, "flint")
    rounded = {name: x.bfloat16() for name, x in model.reference.state_dict().items()}
    model.reference.load_state_dict(rounded)
    save_file(rounded, tmp_path / "model.safetensors")
    # With AMX, products would round their inputs.
    assert_matches(monkeypatch, model, "portable")


def test_experts_that_files_store_transposed(monkeypatch, tmp_path):
    monkeypatch.setattr("ktserve.planning.empty_model.family_of", lambda *_: None)
    monkeypatch.setattr("ktserve.planning.tower_files.family_of", lambda *_: None)
    model = write_tiny(tmp_path, tiny_config("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"))
    tensors = {name: value.clone() for name, value in model.reference.state_dict().items()}
    down = "model.language_model.layers.1.mlp.experts.down_proj"
    save_file(tensors | {down: tensors[down].mT.contiguous()}, tmp_path / "model.safetensors")
    assert_matches(monkeypatch, model)


@pytest.mark.parametrize(("text_type", "is_fast"), [("mistral", True), ("mistral4", False)])
def test_a_wrapper_takes_the_path_of_its_text_model(tmp_path, text_type, is_fast):
    text = transformers.AutoConfig.for_model(text_type, num_hidden_layers=1)
    config = transformers.Mistral3Config(text_config=text, vision_config={"num_hidden_layers": 1})
    config.architectures = ["Mistral3ForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    assert (type(plan(tmp_path, "FP8").model.model).__name__ == "Trunk") == is_fast


def test_very_wide_heads_attend_on_the_cpu(tmp_path, caplog):
    config = tiny_config("olmoe", "OlmoeForCausalLM")
    config.hidden_size = 4 * 288
    config.save_pretrained(tmp_path)
    devices = {p.path: p.device for p in plan(tmp_path, "Q8_0").placements}
    attention = [devices[f"model.layers.0.self_attn.{name}"] for name in ("paged", "q_proj")]
    assert attention == ["cpu", "cuda:0"]
    assert "wider than 256 runs on the CPU" in caplog.text


def test_files_that_cannot_be_trusted_are_refused(tmp_path):
    write(tmp_path, "olmoe")
    [file] = write_gguf(tmp_path / "gguf", "olmoe", {"output_norm.weight": torch.ones(64)})
    with pytest.raises(StartupError, match="give its safetensors"):
        plan(tmp_path, gguf_path=str(file))
    extra = {"model.layers.0.mlp.extra.weight": torch.ones(4)}
    save_file(load_file(tmp_path / "model.safetensors") | extra, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"extra\.weight, which the config has no place for"):
        plan(tmp_path)


@pytest.mark.parametrize("part", ["DecoderLayer", "Attention", "SparseMoeBlock", "Model"])
@pytest.mark.parametrize("name", ["Mixtral", "Olmoe"])
def test_a_weight_that_nothing_reads_is_an_error(monkeypatch, tmp_path, name, part):
    """As if a release of transformers gave the module one more norm."""
    kind = getattr(
        getattr(getattr(transformers.models, name.lower()), f"modeling_{name.lower()}"), name + part
    )
    build = kind.__init__

    def build_more(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.extra_norm = nn.RMSNorm(64)

    monkeypatch.setattr(kind, "__init__", build_more)
    tiny_config(name.lower(), f"{name}ForCausalLM").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="extra_norm") as error:
        plan(tmp_path, "BF16")
    assert re.search("nothing (reads|would read)", str(error.value))


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "NoSuchForCausalLM", "pipeline"])
def test_other_architectures_are_refused(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [name], "n_layer": 1}))
    with pytest.raises(StartupError, match=f"the architecture {name} is not supported, as "):
        plan(tmp_path, "BF16")
