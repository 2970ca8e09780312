"""Gives a type to an argument that a model wrote as bare text."""

import json
import math
from typing import Any

_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def allowed_types(parameters: Any, key: str) -> set[str]:
    """What a tool's schema allows for one argument; empty if it does not say."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    pending = [properties.get(key)] if isinstance(properties, dict) else []
    found: set[str] = set()
    seen: set[int] = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        found.update(kind for kind in _listed(schema.get("type")) if isinstance(kind, str))
        for value in _listed(schema.get("enum")):
            found.add(next((n for n, kinds in _TYPES.items() if type(value) in kinds), "string"))
        pending += [
            each for name in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(name))
        ]
        if isinstance(reference := schema.get("$ref"), str):
            target = parameters
            for part in reference.split("/")[1:]:
                target = target.get(part) if isinstance(target, dict) else None
            pending.append(target)
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def finite_number(text: str) -> float:
    """For json.loads, which would otherwise accept NaN and overflow to infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def parse_json(text: str | bytes | bytearray) -> Any:
    return json.loads(text, parse_constant=finite_number, parse_float=finite_number)


def typed_value(text: str, types: set[str]) -> Any:
    """The value as one of `types`, or the text itself if it is none of them."""
    try:
        value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    return value if any(type(value) in _TYPES.get(name, ()) for name in types) else text


def as_object(arguments: str) -> dict[str, Any]:
    """For those who need a mapping even when the call was cut short or is otherwise broken."""
    value = typed_value(arguments, {"object"})
    return value if isinstance(value, dict) else {}


ANY_BUT_TEXT = set(_TYPES)
