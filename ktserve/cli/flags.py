"""Reads a command line, and any --config file, into Settings and a command's own options."""

import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ktserve.cli.aliases import ALIASES, CONFIG_KEYS, HINTS, SHORT_FLAGS, VALUES, Alias
from ktserve.errors import StartupError
from ktserve.logs import log
from ktserve.settings import Settings

_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_KINDS: dict[str, type] = {
    each.name: next(iter(typing.get_args(each.type)), each.type)
    for each in msgspec.structs.fields(Settings)
}


class Option(NamedTuple):
    """A flag that only one command has."""

    kind: type
    help: str
    short: str = ""


@dataclass
class Arguments:
    values: dict[str, Any] = field(default_factory=dict)  # By field of Settings.
    options: dict[str, Any] = field(default_factory=dict)
    without_effect: list[str] = field(default_factory=list)

    def settings(self) -> Settings:
        key: dict[str, Any] = {"api_key": os.environ.get("KTSERVE_API_KEY") or None}
        return Settings(**key | self.values)

    def log_unused(self) -> None:
        if names := list(dict.fromkeys(self.without_effect)):
            hints = "".join(f"; {hint}" for hint in {HINTS[n] for n in names if n in HINTS})
            log.warning(
                "These have no effect here: %s%s", ", ".join(f"--{n}" for n in names), hints
            )


def parse(words: list[str], options: Mapping[str, Option], takes_model: bool = True) -> Arguments:
    """The last of repeated flags wins, and flags win over the --config file."""
    parser = _Parser(options, takes_model)
    given = list(parser.split(words))
    from_file = [p for name, value in given if name == "config" for p in parser.read(Path(value))]
    arguments, lists = Arguments(), dict[str, list[str]]()
    for name, value in from_file + given:
        if isinstance(value, list):
            value = lists[name] = lists.get(name, []) + value
        parser.store(arguments, name, value)
    return arguments


class _Parser:
    """argparse cannot leave the word after a switch alone unless that is true or false."""

    def __init__(self, options: Mapping[str, Option], takes_model: bool) -> None:
        self._options = {"help": Option(bool, ""), "config": Option(str, ""), **options}
        own = {name: option.kind for name, option in self._options.items()}
        self._kinds = (_KINDS if takes_model else {}) | own
        plain = {n: Alias(n, "switch" if k is bool else "value") for n, k in self._kinds.items()}
        self._flags = (ALIASES if takes_model else {}) | plain
        self._short = SHORT_FLAGS | {o.short: name for name, o in options.items() if o.short}

    def split(self, words: list[str]) -> Iterator[tuple[str, Any]]:
        """Each flag's name and its text, list of texts or truth."""
        rest, has_model = list(words), "model_path" not in self._flags
        while rest:
            word = rest.pop(0)
            if not _is_flag(word):
                if has_model:
                    raise StartupError(f"{word!r} belongs to no flag; see ktserve --help")
                has_model = True
                yield (
                    "gguf_path" if re.search(r"\.gguf$|^[^/]+/[^/]+:\w", word) else "model_path",
                    word,
                )
                continue
            spelling, equals, text = word.partition("=")
            name, negated = self._resolve(spelling)
            texts, takes = [text] if equals else [], self._flags[name].takes
            while rest and not _is_flag(rest[0]) and not (texts and (equals or takes != "values")):
                if takes == "switch" and (negated or rest[0].lower() not in _TRUTHS):
                    break
                texts.append(rest.pop(0))
            if takes == "switch":
                yield name, _truth(spelling, texts[0] if texts else "true") != negated
            elif not texts:
                raise StartupError(f"{spelling} needs a value")
            else:
                yield name, texts if takes == "values" else texts[0]

    def read(self, file: Path) -> Iterator[tuple[str, Any]]:
        """Flags as keys. They may be in sections, as in KTransformers' config.yaml."""
        from ktserve.rules.documents import read_document

        document, _ = read_document(file.expanduser(), "--config")
        if not isinstance(document, dict | None):
            raise StartupError(f"{file} must map flags to values, such as `port: 8000`")
        for key, value in (document or {}).items():
            if not isinstance(value, dict):
                yield from self._from_file(file, str(key).lstrip("-"), value)
                continue
            for leaf, inner in value.items():
                name = CONFIG_KEYS.get(f"{key}.{leaf}") or _plain(str(leaf))
                if name in self._flags and not isinstance(inner, dict):
                    yield from self._from_file(file, name, inner)
                else:
                    yield f"{key}.{leaf}", None

    def _from_file(self, file: Path, key: str, value: Any) -> Iterator[tuple[str, Any]]:
        texts = [] if value in (None, "") else value if isinstance(value, list) else [value]
        try:
            yield from self.split([f"--{key}={text}" for text in texts])
        except StartupError as error:
            raise StartupError(f"{file}: {error}") from error

    def store(self, arguments: Arguments, name: str, value: Any) -> None:
        alias = self._flags.get(name, Alias())
        value = alias.convert(value) if alias.setting else None
        if alias.setting in VALUES and value is not None:
            value = VALUES[alias.setting].get(value.lower(), value.lower())
        if alias.setting is None or value is None:
            arguments.without_effect.append(name)
            return
        kind = self._kinds[alias.setting]
        try:
            value = kind(value)
        except ValueError:
            number = "whole number" if kind is int else "number"
            raise StartupError(f"--{name} is {value!r}, which is not a {number}") from None
        (arguments.options if name in self._options else arguments.values)[alias.setting] = value

    def _resolve(self, spelling: str) -> tuple[str, bool]:
        """The flag's name, and whether it was spelt as its negation."""
        name = self._short.get(spelling) or _plain(spelling.lstrip("-"))
        name = "speculative_" if name.startswith("speculative_") else name
        positive = re.sub("^no_?", "", name)
        if name in self._flags:
            return name, False
        if self._flags.get(positive, Alias()).takes == "switch":
            return positive, True
        if len(longer := [flag for flag in self._flags if flag.startswith(name)]) == 1:
            return longer[0], False
        nearest = difflib.get_close_matches(name, self._flags, 1) or longer
        advice = f"did you mean --{nearest[0]}?" if nearest else "see ktserve --help"
        raise StartupError(f"there is no flag {spelling}; {advice}")


def _plain(name: str) -> str:
    return name.replace("-", "_").lower()


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def _truth(spelling: str, text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise StartupError(f"{spelling} is {text!r}, which is neither true nor false")
    return _TRUTHS[text.lower()]
