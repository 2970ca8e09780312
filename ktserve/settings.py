"""Everything a user can set. `None` means that the plan chooses a value for the machine."""

import msgspec

from ktserve.errors import StartupError

PAGE_TOKENS = 16

# KTransformers' names for its expert kernels, and the bits that each quantises to while loading.
EXPERT_BACKENDS = {"AMXINT4": 4, "AMXINT8": 8, "MOE_INT4": 4, "MOE_INT8": 8} | dict.fromkeys(
    ["LLAMAFILE", "AMXBF16", "BF16", "FP8", "FP8_PERCHANNEL", "RAWINT4", "GPTQ_INT4", "MXFP4"], 0
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    model_path: str
    gguf_path: str | None = None
    optimize_config_path: str | None = None
    model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 10002
    cpu_infer: int | None = None
    cache_lens: int | None = None
    chunk_size: int | None = None
    max_batch_size: int = 8
    max_new_tokens: int | None = None
    use_cuda_graph: bool = True
    gpu_memory_gb: float | None = None
    gpu_experts: int | None = None
    kt_method: str | None = None
    kt_threadpool_count: int | None = None
    stall_seconds: float = 600.0
    force_think: bool = False
    trust_remote_code: bool = False
    api_key: str | None = None
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    web_cross_domain: bool = False
    log_level: str = "info"

    def __post_init__(self) -> None:
        least = {
            "port": 0,
            "cpu_infer": 1,
            "cache_lens": PAGE_TOKENS,
            "chunk_size": 1,
            "max_batch_size": 1,
            "max_new_tokens": 1,
            "gpu_memory_gb": 0.001,
            "gpu_experts": 0,
            "stall_seconds": 1,
            "kt_threadpool_count": 1,
        }
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and not bound <= value < 2**31:
                raise StartupError(f"--{name} is {value}; give a number from {bound} to 2^31")
        if self.kt_method and self.kt_method.upper() not in EXPERT_BACKENDS:
            known = ", ".join(EXPERT_BACKENDS)
            raise StartupError(f"--kt_method is {self.kt_method!r}; choose from {known}")
        if self.api_key == "":
            raise StartupError("--api_key is empty; give a key, or leave the flag out")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl_keyfile needs --ssl_certfile")
        if self.port > 65535:
            raise StartupError(f"--port is {self.port}; give a number up to 65535")
