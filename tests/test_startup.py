"""What start-up refuses, and how it fits itself to the machine."""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ktserve import LLM
from ktserve.errors import StartupError
from ktserve.loading import loader
from ktserve.planning import machine
from ktserve.planning.gpu_room import GPU_RESERVE
from ktserve.planning.meta_model import build_meta_model
from ktserve.planning.plan import make_plan
from ktserve.settings import Settings
from tests.devices import cpu_kernels, random_matrix


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def weights(folder):
    return next(folder.glob("*.gguf"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is damaged"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "tokenizer"),
        (lambda folder: weights(folder).unlink(), "has no .gguf or .safetensors file"),
        (lambda folder: os.truncate(weights(folder), 1000), "Q4_K_M.gguf is cut short"),
        (lambda folder: os.truncate(weights(folder), 1 << 20), "Q4_K_M.gguf is cut short"),
        (lambda folder: shutil.copy(weights(folder), folder / "b.gguf"), "several models"),
        (
            lambda f: weights(f).rename(f / "a-00001-of-00002.gguf"),
            "00002-of-00002.gguf is missing",
        ),
        (edit_config(architectures=["NoSuchForCausalLM"]), "NoSuchForCausalLM is not supported"),
        (edit_config(num_hidden_layers=3), "has no tensor blk.2"),
        (edit_config(num_hidden_layers=1), "has blk.1.* no place for"),
        (edit_config(moe_intermediate_size=512), r"ffn_gate_exps.* has shape \[6, 256, 256\]"),
    ],
)
def test_bad_files_are_named_in_one_line(tiny_gguf, tmp_path, damage, message):
    folder = Path(shutil.copytree(tiny_gguf.folder, tmp_path / "model"))
    damage(folder)
    with pytest.raises(StartupError, match=message) as error:
        LLM(folder, gguf_path=folder, cpu_infer=1)
    assert "\n" not in str(error.value)


def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(machine.torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "driver_version", lambda: "550.54")
    with pytest.raises(StartupError, match=r"driver 550\.54.*cu126"):
        machine.probe()


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ("550.54.14, 8.9", "torch==2.13.0 cu126"),
        ("575.57, 8.9", "torch==2.13.0 cu126"),
        ("570.86, 8.6\\n570.86, 12.0", "torch==2.11.0 cu128"),
        ("580.1, 12.0", "torch==2.13.0"),
        ("470.2, 8.0", ""),
    ],
)
def test_setup_picks_a_torch_build_for_the_driver_and_gpus(tmp_path, gpus, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{gpus}\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    script = Path(__file__).parents[1] / "scripts/torch-build"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([script], env=environment, capture_output=True, text=True)
    assert result.stdout.replace("https://download.pytorch.org/whl/", "").strip() == expected
    assert bool(result.returncode) == (not expected)


@pytest.mark.parametrize(
    ("line", "tree", "files", "prefix"),
    [
        ("0::/a/b", "", ("max", "current"), ""),
        ("4:memory:/a/b", "memory", ("limit_in_bytes", "usage_in_bytes"), "total_"),
    ],
)
def test_what_a_cgroup_uses_is_not_free(monkeypatch, tmp_path, line, tree, files, prefix):
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    group = tmp_path / tree / "a"
    group.mkdir(parents=True)
    stat = f"anon 1\n{prefix}active_file 100\n{prefix}inactive_file 50\n"
    for name, text in zip((*files, "stat"), ("1000", "400", stat), strict=True):
        (group / f"memory.{name}").write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.probe(with_gpus=False).free_ram == 750


@pytest.mark.parametrize(
    ("node_ram", "allowed", "warning"),
    [(1 << 30, True, ""), (1 << 30, False, "the system forbids it"), (1, True, "lacks room")],
)
def test_weights_are_bound_to_their_nodes_or_the_log_says_why(
    tiny_gguf, caplog, node_ram, allowed, warning
):
    plan, asked = plan_for(tiny_gguf), []
    nodes = {"node_of": {0: 0, 1: 1}, "node_ram": {0: 1 << 30, 1: node_ram}}
    host = dataclasses.replace(plan.machine, **nodes)
    plan = dataclasses.replace(plan, machine=host, threads=machine.Threads([0, 1], 2))
    context = SimpleNamespace(bind_memory=lambda: asked.append(True) or allowed)
    loader._bind_memory(plan, SimpleNamespace(context=context))
    assert warning in caplog.text and bool(warning) == ("not bound" in caplog.text)
    assert bool(asked) == (node_ram > 1)


def test_binding_leaves_the_thread_as_it_was():
    def policies():
        return {
            line.split()[1] for line in Path("/proc/thread-self/numa_maps").read_text().splitlines()
        }

    cpu, (stored, values) = cpu_kernels(nodes=2), random_matrix(0, "F32", 64, 64)
    if not cpu.context.bind_memory():
        pytest.skip("the system forbids binding memory")
    before = policies()
    torch.testing.assert_close(
        cpu.linear([cpu.load_matrix(stored)], None, values), values @ values.T
    )
    assert policies() == before


def test_threads_follow_cores_and_quotas(caplog):
    desktop = machine.Machine("avx2", [[n, n + 4] for n in range(4)], float("inf"), 0, [])
    assert desktop.threads(None).cpus == [0, 1, 2, 3]
    assert desktop.threads(2).cpus == [-1, -1]
    assert dataclasses.replace(desktop, cpu_quota=3.5).threads(None).cpus == [0, 1, 2]
    assert desktop.threads(64).cpus == list(range(8))
    assert "64 threads were asked for" in caplog.text


def test_each_numa_node_gets_as_many_threads(caplog):
    cores, node_of = [[n] for n in range(8)], {n: n % 2 for n in range(8)}
    server = machine.Machine("amx", cores, float("inf"), 0, [], node_of)
    assert server.threads(None) == ([0, 2, 4, 6, 1, 3, 5, 7], 2)
    assert server.threads(5, pools=4) == ([0, 2, 1, 3], 2)
    assert "4 NUMA pools were asked for" in caplog.text
    assert server.threads(6, pools=1).nodes == 1


def plan_for(model, free_ram=8 << 30, gpus=(), **flags):
    settings = Settings(model_path=str(model.folder), gguf_path=str(model.folder), **flags)
    host = machine.Machine("portable", [[0]], 1, free_ram, [machine.Gpu("", size) for size in gpus])
    return make_plan(settings, host, build_meta_model(settings, model.folder, host))


def test_sizes_shrink_to_the_memory_there_is(tiny_gguf, caplog):
    reserve = GPU_RESERVE / 1e9
    plan = plan_for(tiny_gguf, gpus=[24 << 30], gpu_memory_gb=reserve + 0.1, cache_lens=10**9)
    unused = plan.budgets["cuda:0"].limit - sum(plan.sizes("cuda:0").values())
    longer = plan.chosen._replace(chunk_tokens=plan.chunk_tokens + 256)
    assert 0 <= unused < plan.costs.workspace("cuda:0", longer) - plan.sizes("cuda:0")["workspace"]
    assert plan.chunk_tokens < 8192
    assert "--cache_lens 1000000000 does not fit" in caplog.text
    with pytest.raises(StartupError, match="more memory on cuda:0"):
        plan_for(tiny_gguf, gpus=[24 << 30], gpu_memory_gb=reserve - 0.1)
