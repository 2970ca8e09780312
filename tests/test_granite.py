"""A real model. KTSERVE_TEST_GGUF names a file of it that llama.cpp's own tools made."""

import os
import time
from pathlib import Path

import httpx
import openai
import pytest
import torch
import transformers

from benchmarks.perplexity import TEXT, perplexity, windows
from ktserve import LLM
from ktserve.settings import Settings
from ktserve.weights.sources import model_folder
from tests.models import load_dequantised
from tests.serving import running

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("granite")]


@pytest.fixture(scope="module", params=["safetensors", "gguf"])
def gguf_file(request):
    if request.param == "safetensors":
        return None
    if "KTSERVE_TEST_GGUF" not in os.environ:
        pytest.skip("KTSERVE_TEST_GGUF is not set")
    return Path(os.environ["KTSERVE_TEST_GGUF"])


def test_it_answers_and_drops_requests_whose_clients_left(gguf_file):
    flags = ["--gguf_path", gguf_file.parent] if gguf_file else []
    with running("--model_path", GRANITE, "--max_batch_size", 1, *flags) as server:
        # Either of these would hold the only place in the batch for many minutes.
        endless = {"model": "any", "prompt": "Once", "extra_body": {"ignore_eos": True}}
        with server.client.completions.create(stream=True, **endless) as stream:
            next(stream)
        with pytest.raises(openai.APITimeoutError):
            server.client.completions.create(timeout=0.5, **endless)
        time.sleep(0.1)
        reply = server.client.chat.completions.create(
            model="any", messages=QUESTION, temperature=0, timeout=120
        )
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        assert httpx.get(f"{server.url}/health").status_code == 200


def test_perplexity_is_within_a_percent_of_transformers(gguf_file):
    folder = model_folder(Settings(model_path=GRANITE))
    prompts = windows(transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT), 6)
    ours = perplexity(LLM(folder, gguf_path=gguf_file, cache_lens=4096), prompts)
    if gguf_file:
        reference = load_dequantised(folder, gguf_file)
    else:
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        losses = [reference(ids, labels=ids).loss for ids in torch.tensor(prompts).split(1)]
    expected = float(torch.stack(losses).mean().exp())
    print(f"perplexity {ours:.4f} against {expected:.4f}")
    assert ours == pytest.approx(expected, rel=0.01)
