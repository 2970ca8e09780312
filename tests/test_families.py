"""Every family against transformers, through prefill and decode. Run on both supported releases."""

import json
import subprocess
import sys
from functools import partial

import gguf
import pytest
import torch

from ktserve.errors import StartupError
from ktserve.kernels.cpu.extension import native
from ktserve.kernels.references import relative_error
from ktserve.planning.empty_model import build_empty_model
from tests import llama_cpp, models
from tests.devices import HAS_GPU, on_a_gpu
from tests.minimax_m3 import write_minimax_m3
from tests.models import FAMILIES, PLAINER_FAMILIES, random_tokens
from tests.stream_models import STREAM_FAMILIES, write_stream_model
from tests.ties import NEAR_TIE, NEAR_TIE_ON_A_GPU, errors_at_best_ties
from tests.watching import Watched, errors_against_transformers

pytestmark = pytest.mark.xdist_group("families")
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.SOURCE.is_dir(), reason="see tests/llama_cpp.py")
# Keys and values are halves, and a GPU's tile products keep 10 bits.
TOLERANCE = 5e-3
# The odd token magnifies tensor cores' rounding, even where nothing is routed. None may pass this.
WORST_ON_A_GPU = 2 * TOLERANCE
ORIGINAL = "original_max_position_embeddings"
# Converting Qwen3.8-Flash-Next alters names that others need, so it is last.
CONVERTED = [*FAMILIES, *PLAINER_FAMILIES, "minimax-m3", *STREAM_FAMILIES]
# The interpreter is slow. Between them these use every GPU kernel and every option of one.
INTERPRETED = ["granite", "minimax", "gpt-oss", "deepseek-v3", "glm-dsa", "qwen3.5"]
ON_GPU = [
    *INTERPRETED,
    *on_a_gpu(*(f for f in CONVERTED if f not in INTERPRETED)),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    made = {}

    def write(family):
        if family == "minimax-m3" and family not in made:
            made[family] = write_minimax_m3(tmp_path_factory.mktemp(family))
        if family not in made:
            has_streams = family in STREAM_FAMILIES
            writer = write_stream_model if has_streams else models.write_tiny_safetensors
            made[family] = writer(tmp_path_factory.mktemp(family), family)
        return made[family]

    return write


@pytest.fixture(scope="module")
def converted(written):
    folders = [str(written(family).folder) for family in CONVERTED]
    command = [sys.executable, "-m", "tests.llama_cpp", "convert", *folders]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return written


def assert_matches(monkeypatch, model, device="cpu", **flags):
    prompt = random_tokens(0, 23 if HAS_GPU or device != "gpu" else 18)
    engine = Watched(monkeypatch, model, device, **{"gpu_experts": 1} | flags)
    is_real_gpu = HAS_GPU and device == "gpu"
    run = engine.run(prompt, 7 if is_real_gpu else 3)
    find_errors = partial(errors_against_transformers, model, prompt, *run)
    if is_real_gpu:
        *others, worst = sorted(errors_at_best_ties(find_errors, TOLERANCE, NEAR_TIE_ON_A_GPU))
        assert max(others) < TOLERANCE and worst < WORST_ON_A_GPU
    else:
        assert max(find_errors()) < TOLERANCE
    return engine


def assert_logprobs_match(model, prompt, done, logits, device):
    """Every token's logits are bounded. So is its log probability, where floats keep all bits."""
    tokens, chosen = prompt + done.tokens, torch.tensor([each.chosen for each in done.logprobs])
    rows = range(len(done.tokens))
    torch.testing.assert_close(
        chosen, logits.log_softmax(dim=1)[rows, done.tokens], atol=1e-4, rtol=0
    )

    @torch.no_grad()
    def find_errors():
        expected = model.reference(torch.tensor([tokens[:-1]])).logits[0, len(prompt) - 1 :]
        of_logits = torch.tensor(list(map(relative_error, logits, expected)))
        apart = (chosen - expected.log_softmax(dim=1)[rows, done.tokens]).abs()
        return of_logits.maximum(apart if device == "cpu" else apart.median())

    near, most = (NEAR_TIE, TOLERANCE) if device == "cpu" else (NEAR_TIE_ON_A_GPU, WORST_ON_A_GPU)
    errors = errors_at_best_ties(find_errors, most, near)
    assert errors.median() < TOLERANCE and errors.max() < most


@pytest.mark.parametrize("level", native.usable_levels())
@pytest.mark.parametrize("family", FAMILIES)
def test_from_safetensors(monkeypatch, written, family, level):
    assert_matches(monkeypatch, written(family), level)


@pytest.mark.parametrize("family", PLAINER_FAMILIES)
def test_plainer_families_from_safetensors(monkeypatch, written, family, caplog):
    assert_matches(monkeypatch, written(family))
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("family", ON_GPU)
def test_on_the_gpu(monkeypatch, written, family, caplog):
    assert_matches(monkeypatch, written(family), "gpu")
    assert "eagerly" not in caplog.text


@needs_llama_cpp
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("family", CONVERTED)
def test_from_llama_cpps_gguf(monkeypatch, converted, family, alone):
    model = converted(family)
    flags = {"model_path": None} if alone else {}
    assert_matches(monkeypatch, model, gguf_path=model.folder / "gguf", **flags)


@needs_llama_cpp
def test_blocks_are_chosen_from_a_lone_gguf(monkeypatch, converted):
    model, prompt = converted("minimax-m3"), random_tokens(0, 100)
    engine = Watched(monkeypatch, model, "cpu", gguf_path=model.folder / "gguf", model_path=None)
    assert max(errors_against_transformers(model, prompt, *engine.run(prompt, 8))) < TOLERANCE


def respelt(file, architecture, change_keys, change_name):
    """A copy of a GGUF file, with a vision tower added."""
    reader, target = gguf.GGUFReader(file), file.parents[1] / "respelt.gguf"
    keys = {name: field.contents() for name, field in reader.fields.items()}
    own, writer = keys["general.architecture"] + ".", gguf.GGUFWriter(target, architecture)
    ours = {name.removeprefix(own): value for name, value in keys.items() if name.startswith(own)}
    keys = {name: value for name, value in keys.items() if name.startswith("tokenizer.")}
    keys |= {f"{architecture}.{name}": value for name, value in change_keys(ours).items()}
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(change_name(tensor.name), tensor.data)
    writer.add_tensor("v.patch_embd.weight", reader.tensors[0].data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def swap_latent_lengths(keys):
    names = [f"attention.{name}_length" for name in ("key", "value")]
    return keys | {n: keys[f"{n}_mla"] for n in names} | {f"{n}_mla": keys[n] for n in names}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "architecture", "change_keys"),
    [
        ("gpt-oss", "gptoss", lambda keys: keys | {"rope.scaling.type": None}),
        ("qwen3.5", "qwen35moe", lambda keys: keys | {"attention.head_count_kv": [0, 2]}),
        ("glm4-lite", "glm4moelite", swap_latent_lengths),
    ],
)
def test_ollamas_spellings(monkeypatch, converted, family, architecture, change_keys):
    def change_name(name):
        name = name.replace("attn_output", "attn_out").replace("ssm_dt.bias", "ssm_dt")
        return name.replace("sinks.weight", "sinks").replace("post_attention_norm", "ffn_norm")

    model = converted(family)
    file = respelt(model.folder / "gguf/model.gguf", architecture, change_keys, change_name)
    assert_matches(monkeypatch, model, gguf_path=file, model_path=None)


@pytest.mark.parametrize("device", ["cpu", *on_a_gpu("gpu")])
@pytest.mark.parametrize("family", [*FAMILIES, "llama", "qwen3.5-dense"])
def test_batches_chunks_and_prefix_hits(monkeypatch, written, family, device):
    model = written(family)
    crowded = Watched(monkeypatch, model, device, chunk_size=27, gpu_experts=1)
    if device == "cpu":
        alone = Watched(monkeypatch, model, device, chunk_size=128, prefix_caching=False).llm
    prompts = [random_tokens(10 + n, 45 + 7 * n) for n in range(3)]
    options = {"max_tokens": 14, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    for least_cached in (0, 48):
        runs = crowded.run_together(prompts, **options)
        for prompt, (done, logits) in zip(prompts, runs, strict=True):
            assert_logprobs_match(model, prompt, done, logits, device)
            assert done.cached_tokens >= least_cached
            if device == "cpu":
                assert done.logprobs == alone.generate([prompt], **options)[0].logprobs
            prompt += [*done.tokens, 5, 6]


@pytest.mark.parametrize("family", ["minimax", "gpt-oss", "deepseek-v3", "qwen3-next"])
def test_transformers_own_modules_still_run(monkeypatch, written, tmp_path, family):
    (tmp_path / "rules.yaml").write_text("- {match: {name: ''}, replace: {class: default}}")
    assert_matches(monkeypatch, written(family), optimize_config_path=tmp_path / "rules.yaml")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_kept_block_runs_the_default_rules_children(monkeypatch, written, tmp_path, family):
    (tmp_path / "rules.yaml").write_text("- {match: {name: (mlp|moe)$}, replace: {class: default}}")
    assert_matches(monkeypatch, written(family), optimize_config_path=tmp_path / "rules.yaml")


@pytest.mark.parametrize("family", ["mixtral", "mistral", "qwen2"])
def test_sliding_windows(monkeypatch, tmp_path, family):
    only_first = {"use_sliding_window": True, "max_window_layers": 1} if family == "qwen2" else {}
    model = models.write_tiny_safetensors(tmp_path, family, sliding_window=7, **only_first)
    assert_matches(monkeypatch, model)


def test_minimax_rotates_part_of_a_head_given_only_rotary_dim(monkeypatch, tmp_path):
    model = models.write_tiny_safetensors(tmp_path, "minimax")
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config.pop("partial_rotary_factor", None)
    (tmp_path / "config.json").write_text(json.dumps(config | {"rotary_dim": 16}))
    assert_matches(monkeypatch, model)


def test_a_flag_turns_yarn_on(monkeypatch, tmp_path):
    scaled = models.write_tiny_safetensors(tmp_path, "qwen3")
    config = json.loads((tmp_path / "config.json").read_text())
    plain = {"rope_parameters": {"rope_theta": 1e4}, "max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | plain))
    engine = assert_matches(monkeypatch, scaled, rope_scaling={"rope_type": "yarn", "factor": 4})
    assert engine.llm._engine.limits.context_tokens == 512
    with pytest.raises(AssertionError):
        assert_matches(monkeypatch, scaled)


@pytest.mark.parametrize(
    ("family", "asked", "kind", "context"),
    [
        ("qwen3", {"rope_type": "default"}, "default", 128),
        ("qwen3", {"factor": 8}, "yarn", 1024),
        ("llama", {"rope_theta": 5e4}, "llama3", 512),
        ("qwen2", {"factor": 2}, "linear", 1024),
        ("qwen3.5", {"rope_type": "yarn", "factor": 4, ORIGINAL: 256}, "yarn", 1024),
    ],
)
def test_rope_flags_set_the_context(written, family, asked, kind, context):
    _, model = build_empty_model(written(family).folder / "config.json", asked)
    assert (model.model.rotary_emb.rope_type, model.config.max_position_embeddings) == (
        kind,
        context,
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"rope_type": "yarn"}, "give --rope_scale"),
        ({"rope_type": "yam"}, "choose from yarn"),
        ({"factor": "4"}, "give a positive number"),
    ],
)
def test_bad_rope_flags_are_named(written, asked, message):
    with pytest.raises(StartupError, match=message):
        build_empty_model(written("qwen2").folder / "config.json", asked)
