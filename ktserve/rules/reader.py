"""Reads a rule file: a YAML list of rules, or a family file that has one under `rules`."""

import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from ktserve.errors import StartupError, one_line

_DEVICE = re.compile(r"cpu|cuda(:\d+)?")
DEVICE_KWARGS = ("generate_device", "out_device")


@dataclass(frozen=True, eq=False)
class Rule:
    where: str  # file:line
    name: re.Pattern[str] | None
    match_class: type | None
    has_replacement: bool
    replace_class: type[nn.Module] | None  # None keeps the module.
    kwargs: dict[str, Any]
    recursive: bool

    def matches(self, path: str, module: nn.Module) -> bool:
        if self.name and not self.name.search(path):
            return False
        return self.match_class is None or isinstance(module, self.match_class)


def read_document(file: Path) -> tuple[Any, yaml.Node | None]:
    """The file's value, and its syntax tree for line numbers."""
    try:
        # Given bytes, the parser detects UTF-16 and a byte-order mark by itself.
        source = file.read_bytes()
        return yaml.safe_load(source), yaml.compose(source, yaml.SafeLoader)
    except OSError as error:
        raise StartupError(
            f"cannot read the rule file {file}: {error.strerror}; check --optimize_config_path"
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{file}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise StartupError(f"{file}: not valid YAML: {one_line(error)}") from error


def read_rules(file: Path) -> list[Rule]:
    entries, node = read_document(file)
    if isinstance(entries, dict) and node:
        entries = entries.get("rules")
        node = next((value for key, value in reversed(node.value) if key.value == "rules"), None)
    if not isinstance(entries, list) or not node:
        raise StartupError(f"{file} holds no rules; it must be a list of `match` and `replace`")
    return [
        _parse(entry, f"{file}:{item.start_mark.line + 1}")
        for entry, item in zip(entries, node.value, strict=True)
    ]


def _parse(entry: Any, where: str) -> Rule:
    entry = _mapping(entry, "a rule", where)
    match = _mapping(entry.get("match"), "`match`", where)
    replace = _mapping(entry.get("replace"), "`replace`", where)
    kwargs = _mapping(replace.get("kwargs"), "`kwargs`", where)
    if match.get("name") is None and match.get("class") is None:
        raise StartupError(f"{where}: `match` is empty; give it a `name`, a `class` or both")
    for key in DEVICE_KWARGS:
        if key in kwargs and not _DEVICE.fullmatch(str(kwargs[key])):
            raise StartupError(f"{where}: {key} is {kwargs[key]!r}; use cpu, cuda or cuda:N")
    recursive = entry.get("recursive", True)
    if not isinstance(recursive, bool):
        raise StartupError(f"{where}: `recursive` is {recursive!r}; use true or false")
    keeps = replace.get("class") in (None, "default")
    return Rule(
        where,
        name=None if match.get("name") is None else _pattern(match["name"], where),
        match_class=None if match.get("class") is None else _module_class(match["class"], where),
        has_replacement="replace" in entry,
        replace_class=None if keeps else _module_class(replace["class"], where),
        kwargs={str(key): value for key, value in kwargs.items()},
        recursive=recursive,
    )


def _mapping(value: Any, what: str, where: str) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise StartupError(f"{where}: {what} must be a mapping of keys to values")
    return value or {}


def _pattern(text: Any, where: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, TypeError, OverflowError) as error:
        raise StartupError(f"{where}: {text!r} is not a regular expression: {error}") from error


def _module_class(path: Any, where: str) -> type[nn.Module]:
    try:
        found = pkgutil.resolve_name(str(path))
    # Importing runs the user's code, which may raise anything.
    except Exception as error:
        raise StartupError(
            f"{where}: cannot import {path} ({one_line(error)}); check its spelling and PYTHONPATH"
        ) from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise StartupError(f"{where}: {path} is not a subclass of torch.nn.Module")
    return found
