"""Turns `--model_path` into a local folder."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from ktserve.errors import StartupError, one_line
from ktserve.settings import Settings

_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


def model_folder(settings: Settings) -> Path:
    """Downloads what is needed if the path is a Hugging Face id."""
    folder = Path(settings.model_path).expanduser()
    if not folder.exists():
        extra = ["*.py"] * settings.trust_remote_code
        extra += ["model*.safetensors"] * (settings.gguf_path is None)
        folder = _download(settings.model_path, _DESCRIPTION_FILES + extra)
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{folder} has no config.json; --model_path takes the model's Hugging Face folder or "
            "id, and --gguf_path its GGUF file"
        )
    return folder


def _download(repository: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    except HFValidationError as error:
        raise StartupError(
            f"{repository} does not exist; --model_path takes a folder or a Hugging Face id"
        ) from error
    # The hub raises its HTTP library's own errors, and that library differs between releases.
    except Exception as error:
        raise StartupError(
            f"{repository} is not a folder, and downloading it failed ({one_line(error)}); "
            "check --model_path and the connection"
        ) from error
