"""Adapts a client's JSON schema to what llguidance can enforce, and to what a small model can finish."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")

# With no whitespace of its own choosing, a model cannot loop on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def enforceable(schema: Schema, *, strict: bool) -> Schema:
    """The schema in a form that llguidance can enforce.

    Unless it is `strict`, keywords that no grammar can express, such as `not` and `if`, are passed over.
    """
    schema = deepcopy(schema)
    nodes = list(_nodes(schema))
    composed = any(map(_is_composed, nodes))
    for node in nodes:
        _relax(node)
        if not composed:
            _close(node)
    return schema | {"x-guidance": _OPTIONS | {"lenient": not strict}}


def _nodes(value: Any) -> Iterator[Schema]:
    """Every subschema. What is malformed is passed over, for llguidance to name."""
    if isinstance(value, list):
        for item in value:
            yield from _nodes(item)
    elif isinstance(value, dict):
        yield value
        for key in _SCHEMAS:
            yield from _nodes(value.get(key))
        for key in _MAPS_OF_SCHEMAS:
            if isinstance(value.get(key), dict):
                yield from _nodes(list(value[key].values()))


def _relax(node: Schema) -> None:
    """Removes what pydantic and zod write for everyday types but a grammar cannot express."""
    node.pop("uniqueItems", None)
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if _LOOKAROUND.search(str(node.get("pattern"))):
        del node["pattern"]
    if node.get("propertyNames") == {"type": "string"}:
        del node["propertyNames"]
    if isinstance(node.get("anyOf"), list):
        node["anyOf"] = [option for option in node["anyOf"] if option != {"not": {}}]


def _is_composed(node: Schema) -> bool:
    """Whether one object's properties may be spread over several schemas, none of which can then be closed."""
    if isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1:
        return True
    return "properties" in node and any(
        key in node for key in ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas")
    )


def _close(node: Schema) -> None:
    """Forbids properties that the schema does not list. A small model would invent them without end."""
    properties, required = node.get("properties"), node.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or "minProperties" in node:
        return
    if all(str(name) in properties for name in required):
        node.setdefault("additionalProperties", False)
