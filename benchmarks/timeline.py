"""Where a GPU step's time goes, kernel by kernel, with its experts checked against the reference.

python -m benchmarks.timeline SYNTHETIC_FOLDER [--gpu_experts N] [--jobs 1x512+32 1x8192+1]
"""

import argparse
import random
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ktserve.kernels.references import relative_error, routed_experts
from ktserve.llm import LLM
from ktserve.logs import log_to_stderr
from ktserve.operators import Experts

# Three products whose inputs the CPU rounds to bytes.
_TOLERANCE = 0.045


def check_experts(llm: LLM) -> None:
    """Compares one layer, through every path, with the same weights dequantised in float32."""
    model = llm._engine.model
    layer = [m for m in model.trunk.modules() if isinstance(m, Experts)][1]
    stored, config = layer.stored_experts, layer.config
    values = [[torch.from_numpy(matrix.to_floats()) for matrix in expert] for expert in stored]
    for tokens in (1, 4, 100, 2048):
        x = torch.randn(tokens, config.hidden_size)
        weights, ids = torch.rand(tokens, len(stored)).topk(config.num_experts_per_tok)
        got = layer(*(t.to(model.kernels.device) for t in (x, ids, weights))).cpu()[:4]
        x, ids, weights = x[:4], ids[:4], weights[:4]
        error = relative_error(got, routed_experts(values.__getitem__, x, ids, weights))
        ids[0, 0] = (ids[0, 0] + 1) % len(stored)
        swapped = relative_error(got, routed_experts(values.__getitem__, x, ids, weights))
        print(f"{tokens} tokens: error {error:.4f}, or {swapped:.3f} with one expert swapped")
        if not error < _TOLERANCE < swapped:
            raise SystemExit("the experts do not match the reference")


def profile(llm: LLM, job: str) -> None:
    """A job is STREAMSxPROMPT+NEW. If it generates, only its decode steps are shown."""
    streams, prompt_tokens, new_tokens = map(int, re.split("[x+]", job))
    engine = llm._engine

    def run(profiler: Any) -> float:
        prompts = [random.choices(range(300, 49000), k=prompt_tokens) for _ in range(streams)]
        step, start = engine.step, [0.0]

        def timed_step() -> Any:
            running = engine.scheduler.running
            decoding = len(running) == streams and all(sequence.generated for sequence in running)
            if not start[0] and (decoding or new_tokens == 1):
                if profiler:
                    profiler.start()
                start[0] = time.perf_counter()
            return step()

        vars(engine)["step"] = timed_step
        llm.generate(prompts, max_tokens=new_tokens, ignore_eos=True, temperature=1, top_k=40)
        del vars(engine)["step"]
        return time.perf_counter() - start[0]

    steps = max(1, new_tokens - 1)
    seconds = min(run(None) for _ in range(1 if prompt_tokens > 10000 else 2)) / steps
    rate = streams * (prompt_tokens if new_tokens == 1 else 1) / seconds
    print(f"\n{job}: {seconds * 1e3:.2f} ms a step, {rate:.1f} tokens/s", flush=True)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    run(profiler)
    profiler.stop()
    kernels = defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kernels[event.name[:48]].append(event.device_time)
    for name, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:14]:
        each = f"{len(times) / steps:6.0f} x {sum(times) / len(times):7.1f} us"
        print(f"{sum(times) / steps / 1e3:8.2f} ms {each}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu_experts", type=int)
    parser.add_argument("--cpu_infer", type=int)
    parser.add_argument("--jobs", nargs="*", default=["1x512+33", "4x32+17", "1x512+1", "1x8192+1"])
    flags = vars(parser.parse_args())
    folder, jobs = flags.pop("folder"), flags.pop("jobs")
    log_to_stderr("info")
    llm = LLM(folder, gguf_path=folder, **flags)
    with torch.inference_mode():
        check_experts(llm)
    for job in jobs:
        profile(llm, job)


if __name__ == "__main__":
    main()
