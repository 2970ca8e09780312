"""A real `ktserve` process for tests."""

import contextlib
import os

import openai

from benchmarks.servers import KTSERVE, started


@contextlib.contextmanager
def running(*flags, wait=True, command="serve"):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    with started(
        [*KTSERVE, command, "--cpu_infer", "1", *map(str, flags)], env=environment
    ) as server:
        if wait:
            server.wait_until_ready(500)
        server.url = f"http://127.0.0.1:{server.port}"
        server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield server
