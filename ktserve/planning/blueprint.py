"""The rewritten model before it has weights: config, file headers and rules, checked together."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ktserve.errors import StartupError, one_line
from ktserve.kernels.cpu.extension import native
from ktserve.logs import log
from ktserve.operators import Experts
from ktserve.operators.attention import check_rotary
from ktserve.rules.families import Family, family_of
from ktserve.rules.reader import read_rules
from ktserve.rules.rewrite import Placement, rewrite
from ktserve.settings import EXPERT_BACKENDS, Settings
from ktserve.weights.checkpoint import Checkpoint, open_weights


@dataclass(frozen=True, eq=False)
class Blueprint:
    config: Any
    checkpoint: Checkpoint
    model: Any
    placements: list[Placement]


def draw_blueprint(settings: Settings, folder: Path, gpu_count: int) -> Blueprint:
    family, config, model = build_empty_model(folder / "config.json")
    rules = read_rules(Path(settings.optimize_config_path or family.file).expanduser())
    checkpoint = _open_checkpoint(settings, folder, family, config, model)
    check_rotary(model.get_submodule("model.rotary_emb"))
    placements = rewrite(model, rules, checkpoint, config, gpu_count)
    _choose_expert_backend(settings, placements)
    return Blueprint(config, checkpoint, model, placements)


def _choose_expert_backend(settings: Settings, placements: list[Placement]) -> None:
    layers = [p.module for p in placements if isinstance(p.module, Experts)]
    for layer in layers if settings.kt_method else []:
        layer.use_backend(settings.kt_method or "")
    tensors = [tensor for layer in layers for tensor in layer.stored_experts[0]]
    changes = {f"{t.original.format_name} to {t.format_name}" for t in tensors if t.original}
    if changes:
        log.warning("As asked, experts are quantised from %s, which is lossy", ", ".join(changes))
    elif EXPERT_BACKENDS.get((settings.kt_method or "").upper()):
        log.info("The experts are quantised already, and run as they are")


def build_empty_model(config_file: Path) -> tuple[Family, Any, nn.Module]:
    try:
        values = json.loads(config_file.read_bytes())
        architecture = str(values["architectures"][0])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"{config_file} is damaged or names no architecture ({one_line(error)}); "
            "download it again"
        ) from error
    family = family_of(architecture)
    model_class = getattr(transformers, family.architecture)
    try:
        config = model_class.config_class.from_dict(values)
        with torch.device("meta"):
            return family, config, model_class(config).eval()
    # transformers raises whatever a wrong value happens to cause.
    except Exception as error:
        raise StartupError(
            f"{config_file} does not describe a {architecture} ({one_line(error)}); "
            "download it again"
        ) from error


def _open_checkpoint(
    settings: Settings, folder: Path, family: Family, config: Any, model: nn.Module
) -> Checkpoint:
    path = Path(settings.gguf_path).expanduser() if settings.gguf_path else folder
    quantisation = getattr(config, "quantization_config", None) or {}
    files = open_weights(path, settings.gguf_path is not None, quantisation)
    if files.gguf_architecture not in (None, family.gguf_architecture):
        raise StartupError(
            f"{path} holds a {files.gguf_architecture} model but {folder} describes a "
            f"{family.architecture}; --model_path must describe the same model as the weights"
        )
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters}
    checkpoint = Checkpoint(files, shapes, native.formats(), config.tie_word_embeddings)
    if files.gguf_architecture and family.gguf_pairs_rotary_rows:
        attention: Any = model.get_submodule("model.layers.0.self_attn")
        checkpoint.unpair_rotary_rows(attention.head_dim)
    return checkpoint
