"""Images through the engine, against transformers' whole models."""

import copy
import gc
import json
import multiprocessing
import shutil
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention

from ktserve.kernels.image_rows import ImageRows
from ktserve.kernels.references import relative_error
from ktserve.runner import images
from ktserve.scheduler.speculation.head import HeadDrafter
from ktserve.scheduler.speculation.row_cost import RowCost
from ktserve.vision import description
from ktserve.vision.description import tower_in_shards
from ktserve.vision.encoder import Encoder
from tests import llama_cpp
from tests.devices import HAS_GPU, random_floats
from tests.heads import write_with_head
from tests.test_attention import attention_layer, make_batch
from tests.test_families import TOLERANCE, WORST_ON_A_GPU, needs_llama_cpp
from tests.test_runner import split_the_cpu
from tests.test_speculation import foresee
from tests.towers import SEEING, tower_inputs, write_seeing
from tests.watching import Watched

pytestmark = pytest.mark.xdist_group("towers")
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    made = {}

    def write(name):
        if name not in made:
            made[name] = write_seeing(tmp_path_factory.mktemp(name), name)
        return made[name]

    return write


@pytest.fixture(scope="module")
def converted(written):
    def convert():
        # The converter has a gguf package of its own.
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        torch.set_num_threads(1)
        llama_cpp.convert(folders)

    folders = [str(written(name).folder) for name in SEEING]
    # A fork has imported transformers already, which is most of the converter's time.
    child = multiprocessing.get_context("fork").Process(target=convert)
    # Earlier engines must not be collected there, where they have no threads to join.
    gc.freeze()
    child.start()
    gc.unfreeze()
    child.join()
    assert child.exitcode == 0
    return written


class Served(Watched):
    """Takes the engine's own requests, and counts the images that its tower encodes."""

    def __init__(self, monkeypatch, model, device="cpu", **flags):
        super().__init__(monkeypatch, model, device, **{"gpu_experts": 1} | flags)
        self.model, self.engine, self.encoded = model, self.llm._engine, []
        encode = Encoder.encode

        def count(encoder, image, room):
            self.encoded.append(image)
            return encode(encoder, image, room)

        monkeypatch.setattr(Encoder, "encode", count)

    def serve(self, *requests):
        outputs = defaultdict(list)
        for request in requests:
            self.engine.add(request)
        while not self.engine.idle:
            for output in self.engine.step():
                outputs[output.id].append(output)
        return [outputs[request.id] for request in requests]

    def errors(self, request, outputs):
        """Each token's, against what transformers makes of `request`."""
        assert [output.finish for output in outputs][-1] == "length", outputs[-1].error
        expected = self.model.logits(request, [output.token for output in outputs])
        got = (self.logits[request.id, len(request.prompt) + n] for n in range(len(outputs)))
        return list(map(relative_error, got, expected))

    def error(self, request, outputs):
        return max(self.errors(request, outputs))

    def check(self, *requests):
        served = self.serve(*requests)
        assert max(map(self.error, requests, served)) < TOLERANCE
        return served


def two_images(model, id=0, seeds=(1, 2), count=3):
    first, second = (model.picture(seed, 3, 4) for seed in seeds)
    return model.request(id, 5, first, 2, second, 6, count=count)


@pytest.mark.parametrize("name", SEEING)
def test_from_safetensors_and_not_with_images_swapped(monkeypatch, written, name, caplog):
    served = Served(monkeypatch, model := written(name), chunk_size=14)
    served.check(two_images(model), model.request(1, model.picture(3, 5, 2), 1))
    assert "eagerly" not in caplog.text
    [swapped] = served.serve(two_images(model, 2, seeds=(2, 1)))
    assert served.error(two_images(model, 2), swapped) > 4 * TOLERANCE


@needs_llama_cpp
@pytest.mark.parametrize("name", SEEING)
def test_from_llama_cpps_files_alone(monkeypatch, converted, name):
    model = converted(name)
    Served(monkeypatch, model, model_path=None, gguf_path=model.folder / "gguf").check(
        two_images(model)
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [("qwen", "qwen3-vl"), ("kimi", "kimi"), ("gemma", "gemma4"), ("glm", "glm5-next")],
)
@torch.no_grad()
def test_each_tower_alone_and_in_bfloat16_from_ram_or_its_file(written, tmp_path, kind, name):
    model = written(name)
    tensors = load_file(model.folder / WEIGHTS)
    save_file({key: values.bfloat16() for key, values in tensors.items()}, tmp_path / WEIGHTS)
    values = json.loads((model.folder / "config.json").read_text())["vision_config"]
    [image] = model.request(0, picture := model.picture(0, 3, 4)).images

    def features(folder, dtype, keeps=False):
        encoder = Encoder(tower_in_shards(kind, 64, values, model.folder, [folder / WEIGHTS]))
        if keeps:
            encoder.keep(None)
        return encoder.encode(image, torch.empty(encoder.staged_values, dtype=dtype))[0]

    inputs = tower_inputs(model.reference.config.model_type, [picture])
    [expected] = model.reference.model.get_image_features(**inputs).pooler_output
    assert max(map(relative_error, features(model.folder, torch.float32), expected)) < 1e-4
    rounded = features(tmp_path, torch.bfloat16)
    assert torch.equal(rounded, features(tmp_path, torch.bfloat16, keeps=True))
    inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    [theirs] = (
        copy.deepcopy(model.reference.model).bfloat16().get_image_features(**inputs).pooler_output
    )
    ours, own = (max(map(relative_error, x.float(), expected)) for x in (rounded, theirs))
    assert ours < 2 * own < 0.25


def test_plain_positions_would_fail(monkeypatch, written):
    served = Served(monkeypatch, model := written("qwen3.5"))
    monkeypatch.setattr(images, "three_axes", lambda _, a, b: np.tile(np.arange(a, b), (3, 1)))
    monkeypatch.setattr(images, "shift_of", lambda _: 0)
    request = two_images(model)
    assert served.error(request, *served.serve(request)) > 4 * TOLERANCE


def test_a_repeated_image_is_a_hit_and_another_is_not(monkeypatch, written):
    served = Served(monkeypatch, model := written("qwen3.5"))
    seen, other = model.picture(1, 5, 6), model.picture(2, 5, 6)
    served.check(model.request(0, 70, seen, 30))
    # Without the features that it kept, only the prefix cache can spare the tower.
    served.engine._images.tower._latest.clear()
    [again] = served.check(model.request(1, 70, seen, 30))
    assert again[0].cached_tokens >= 112 and len(served.encoded) == 1
    for id, picture in enumerate([other, other.reshape(6 * model.token_side, -1, 3)], 2):
        [different] = served.check(model.request(id, 70, picture, 30))
        assert different[0].cached_tokens <= 64 and len(served.encoded) == id
    served.check(model.request(4, 3, other, 2))
    assert len(served.encoded) == 3


def test_a_stored_prefix_is_of_one_tower(monkeypatch, written, tmp_path):
    def cached_tokens():
        served = Served(monkeypatch, model, prefix_cache_dir=tmp_path)
        [outputs] = served.serve(model.request(0, 20, model.picture(1, 4, 5), 20))
        served.engine.save_prefixes(lambda: True)
        served.engine.store.disk.flush()
        return outputs[0].cached_tokens

    model = written("kimi")
    assert [cached_tokens(), cached_tokens()] == [0, 48]
    monkeypatch.setattr(description, "_read_processor", lambda _: {})
    assert cached_tokens() == 16


@pytest.mark.parametrize("is_pipelined", [False, True])
def test_a_crowd_with_equal_prefixes_preemption_and_drafts(monkeypatch, written, is_pipelined):
    if is_pipelined:
        split_the_cpu(monkeypatch)
    model = written("qwen3.5")
    served = Served(monkeypatch, model, cache_lens=208, chunk_size=13, speculation="ngram")
    scheduler, released = served.engine.scheduler, []
    release = scheduler.cache.release
    monkeypatch.setattr(scheduler.cache, "release", lambda s: (released.append(s), release(s)))
    shared = model.picture(0, 6, 11)
    requests = [model.request(n, 4, shared, 12 + n, count=20) for n in range(2)]
    requests += [model.request(n, n, model.picture(n, 2, n), 1, count=40) for n in range(2, 6)]
    requests.append(model.request(6, 9, count=40))
    outputs = served.check(*requests)
    assert len(released) > len(requests) and outputs[1][0].cached_tokens >= 64
    assert len(served.encoded) == 5
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    foresee(served.llm, [requests[3].prompt + [output.token for output in outputs[3]]])
    served.check(requests[3])
    assert scheduler.speculator.accepted > 10


def test_an_image_whose_tokens_see_each_other_is_never_cut(monkeypatch, written):
    served = Served(monkeypatch, model := written("gemma4"), chunk_size=30, cache_lens=160)
    # With streams open, a step has less room for prompts than most of these images need.
    served.engine.scheduler._shared_chunk_tokens = 7
    pictures = [model.picture(n, n, 6) for n in range(1, 6)]
    served.check(
        *(model.request(n, n, p, 1, pictures[0], 2, count=25) for n, p in enumerate(pictures))
    )
    # A hit may end inside one, as its pages were computed with all of it.
    served.check(model.request(5, 9, pictures[4], 1))
    [again] = served.check(model.request(6, 9, pictures[4], 2))
    assert again[0].cached_tokens == 32
    monkeypatch.setattr(images.ImageInputs, "_last_seen", lambda *_: None)
    causal = model.request(7, 3, pictures[1], 1)
    assert served.error(causal, *served.serve(causal)) > 4 * TOLERANCE


def test_text_after_an_image_is_replayed(monkeypatch, written):
    served = Served(monkeypatch, model := written("qwen3.5"), chunk_size=8, speculation="off")
    graphs, replays = served.engine._runner.captured.graphs, []
    replay = graphs.start
    monkeypatch.setattr(graphs, "start", lambda size: (replays.append(size), replay(size))[1])
    served.check(model.request(0, 3, model.picture(0, 2, 3), count=12))
    assert len(replays) == 11


def test_an_mtp_head_rotates_as_the_model_does(monkeypatch, written, tmp_path):
    model = written("qwen3.5")
    write_with_head(tmp_path, "qwen3.5")
    head = {n: t.clone() for n, t in load_file(tmp_path / WEIGHTS).items() if n.startswith("mtp.")}
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    save_file(load_file(model.folder / WEIGHTS) | head, tmp_path / WEIGHTS)
    monkeypatch.setattr(HeadDrafter, "cost", 0.0)
    monkeypatch.setattr(RowCost, "of", lambda *_: 1.0)
    served = Served(monkeypatch, model, model_path=tmp_path, speculation="mtp", max_batch_size=1)
    runner, shifts = served.engine._runner.feed.mtp, set()
    upload = runner._upload

    def watch(chunks):
        batch = upload(chunks)
        shifts.update((batch.angle_rows - batch.positions).tolist())
        return batch

    monkeypatch.setattr(runner, "_upload", watch)
    served.check(two_images(model, count=8))
    assert shifts == {2 * (4 - 12)} and served.engine.scheduler.speculator.drafted


def test_a_bad_image_fails_its_own_request_and_leaves_no_prefix(monkeypatch, written):
    served = Served(monkeypatch, model := written("kimi"), image_max_tokens=20)
    good = model.request(0, 2, model.picture(1, 4, 5), 30)
    [image] = good.images
    faults = {
        "vision tower failed": [replace(image, pixels=image.pixels[:-9])],
        "from 1 to 20 tokens": [replace(image, rows=5)],
        "within the prompt": [replace(image, offset=40)],
        "follow one another": [image, image],
    }
    bad = [replace(good, id=id, images=each) for id, each in enumerate(faults.values(), 2)]
    other = two_images(model, 1)
    outputs, *failed = served.serve(other, *bad)
    assert served.error(other, outputs) < TOLERANCE
    assert all(reason in each.error for reason, [each] in zip(faults, failed, strict=True))
    assert served.check(good)[0][0].cached_tokens == 0


def test_each_block_of_a_tower_is_progress(monkeypatch, written):
    served, notes = Served(monkeypatch, model := written("kimi")), []
    served.engine.watch_towers(lambda: notes.append(torch.get_num_threads()))
    served.check(two_images(model))
    assert (notes, torch.get_num_threads()) == ([2] * 6, 1)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, as the interpreter takes long")
@pytest.mark.parametrize("name", SEEING)
def test_on_the_gpu(monkeypatch, written, name):
    served = Served(monkeypatch, model := written(name), "gpu", chunk_size=20)
    requests = two_images(model, count=8), model.request(1, 30, count=8)
    for errors in map(served.errors, requests, served.serve(*requests)):
        *others, worst = sorted(errors)
        assert max(others) < TOLERANCE and worst < WORST_ON_A_GPU


@torch.inference_mode()
def test_a_gpus_tower_borrows_from_the_expert_cache(monkeypatch, written):
    flags = {"use_cuda_graph": False, "gpu_experts": 3}
    served = Served(monkeypatch, model := written("qwen3-vl"), "gpu", **flags)
    [hybrid], [image] = (
        served.engine.model.runtime.hybrids.values(),
        model.request(0, model.picture(1, 2, 3)).images,
    )
    tower, cache = served.engine._images.tower, hybrid.cache
    cache.fill()
    table, memory = cache.table.clone(), cache.memory.clone()
    features = tower.features(image, bool)
    expected = tower.encoder.encode(image, torch.empty(tower.encoder.staged_values))
    assert relative_error(features, expected) < 1e-3
    overwritten = cache.memory.data_ptr() + (cache.memory != memory).nonzero().max()
    assert 0 < table[table > 0].min() < overwritten < cache.table[cache.table > 0].min()


def test_a_tower_that_fails_at_start_up_leaves_an_engine_and_its_experts(
    monkeypatch, written, caplog
):
    def spoil(_encoder, _image, room):
        spoiled.append(room.nbytes)
        raise torch.OutOfMemoryError("no room")

    spoiled = []
    monkeypatch.setattr(Encoder, "encode", spoil)
    flags = {"use_cuda_graph": False, "gpu_experts": 3}
    served = Served(monkeypatch, model := written("qwen3-vl"), "gpu", **flags)
    assert "Images are not served, as the vision tower failed: no room" in caplog.text
    [[refused]] = served.serve(two_images(model))
    assert served.engine.limits.sight is None and "failed at start-up" in refused.error
    [hybrid] = served.engine.model.runtime.hybrids.values()
    cache = hybrid.cache
    assert cache.table[cache.table > 0].min() >= cache.memory.data_ptr() + spoiled[0]


def test_tokens_that_see_ahead_in_a_window(kernels):
    layer = attention_layer(kernels, 2, 1, 16, window=9)
    # The same rotation for all, so that plain attention is the reference.
    layer.angles.copy_(torch.tensor([1.0] * 8 + [0.0] * 8))
    positions, qkv = torch.arange(150), random_floats(0, 150, 64)
    last = torch.where((positions >= 120) & (positions < 140), 139, positions)
    batch = make_batch([range(150)], [list(range(10))], kernels.device)
    batch.images = ImageRows(positions[:0], torch.empty(0), last.int())
    got = kernels.attention(layer, batch, qkv.to(kernels.device, copy=True))
    heads = qkv.view(150, 4, 16).transpose(0, 1)
    mask = (positions <= last[:, None]) & (positions > positions[:, None] - 9)
    expected = scaled_dot_product_attention(heads[:2], heads[2], heads[3], mask)
    assert max(map(relative_error, got, expected.transpose(0, 1).flatten(1))) < 4e-3
