"""Gives stored tensors the names and shapes that transformers would, without reading them."""

import re
from collections.abc import Mapping
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

from ktserve.errors import StartupError
from ktserve.weights.layouts import transposed_each
from ktserve.weights.tensors import StoredTensor

# ERNIE 4.5 VL's experts for image tokens. Files keep them, and their biases, after those for text.
IMAGE_EXPERTS = "vision_moe"
_MERGES = {"MergeModulelist", "Concatenate", "ErnieFuseAndSplitTextVisionExperts"}
_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def converted(whole: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """`whole` is the model. What it ignores when loading, and its other towers, are left out."""
    transforms = get_model_conversion_mapping(whole)
    converters = [each for each in transforms if hasattr(each, "operations")]
    renamings = [each for each in transforms if each not in converters]
    shapes = {name: tuple(value.shape) for name, value in whole.state_dict().items()}
    ignored, towers = _ignored(whole), _towers(whole)
    # Files may leave `model.` off the names of these.
    trunk_parts = whole.model._modules.keys() - whole._modules.keys()
    result = {}
    for stored, tensor in tensors.items():
        # weights/mtp.py finds a head by the names that files give it.
        if (name := stored).startswith("mtp."):
            result[name] = tensor
            continue
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        # As in transformers, a name that is the model's own stays if its renaming is not.
        name = stored if stored in shapes and name not in shapes else name
        if name.partition(".")[0] in trunk_parts:
            name = f"model.{name}"
        if f"{name}.".startswith(towers) or (name not in shapes and ignored.search(name)):
            continue
        for converter in converters:
            target, pattern = converter.rename_source_key(name)
            if pattern is not None:
                name, tensor = _convert(converter, pattern, target, tensor, shapes.get(target))
                break
        if f".{IMAGE_EXPERTS}." not in name:
            result[name] = tensor
    return result


def _ignored(whole: Any) -> re.Pattern[str]:
    lists = (getattr(each, "_keys_to_ignore_on_load_unexpected", None) for each in whole.modules())
    return re.compile("|".join(["$^", *(pattern for each in lists for pattern in each or [])]))


def _towers(whole: Any) -> tuple[str, ...]:
    if not hasattr(whole.model, "language_model"):
        return ()
    parts = {name.partition(".")[0] for name in whole.model.state_dict()} - {"language_model"}
    return tuple(f"model.{part}." for part in parts)


def _convert(
    converter: Any, pattern: str, target: str, tensor: StoredTensor, shape: tuple[int, ...] | None
) -> tuple[str, StoredTensor]:
    """Experts stay apart, under names that weights/experts.py knows."""
    steps, first = [type(step).__name__ for step in converter.operations], converter.operations[0]
    last_two = {len(tensor.shape) - 2, len(tensor.shape) - 1}
    if steps == ["Transpose"] and {first.dim0, first.dim1} == last_two:
        is_done = first.check_dims and tensor.shape == shape
        return target, tensor if is_done else transposed_each(tensor)
    is_shared = IMAGE_EXPERTS in converter.target_patterns[-1]
    if steps == ["Chunk"] and is_shared and shape and len(shape) == 2:
        return target, tensor.row_slice(0, shape[0])
    if (found := _EXPERTS.fullmatch(target)) and set(steps) <= _MERGES:
        sources = converter.source_patterns
        projection = found[2] if len(sources) == 1 else ("gate", "up")[sources.index(pattern)]
        if set(steps) == {"Concatenate"}:
            return f"{found[1]}.{projection}_proj", tensor
        expert = re.findall(r"\.(\d+)\.", tensor.name)[-1]
        if is_shared and shape and int(expert) >= shape[0]:
            return f".{IMAGE_EXPERTS}.", tensor
        return f"{found[1]}.{expert}.{projection}_proj.weight", tensor
    raise StartupError(
        f"{tensor.name} in {tensor.file} needs transformers' conversion {' and '.join(steps)}, "
        "which is not supported"
    )
