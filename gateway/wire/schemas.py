"""The wire types as JSON Schema. A field's description is the docstring under it, and `/docs` shows it to users."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as types

from gateway.wire import realtime
from gateway.wire.common import Json

REF = "#/components/schemas/"
# These fields are held as plain objects, because an absent setting differs from a null one, and are checked later.
_CHECKED_AS: dict[tuple[type, str], tuple[type, ...]] = {
    (realtime.UpdateSession, "session"): (realtime.Settings,),
    (realtime.SecretRequest, "session"): (realtime.Settings,),
    (realtime.CreateResponse, "response"): (realtime.ResponseOptions, realtime.Settings),
}


def described_schemas(shapes: list[Any]) -> tuple[list[Json], Json]:
    """The schema of each shape, and by name those of the structs that they refer to."""
    every = [*shapes, *(shape for later in _CHECKED_AS.values() for shape in later)]
    structs = {each.cls: each for shape in types.multi_type_info(every) for each in _structs_in(shape)}
    schemas, components = msgspec.json.schema_components([*shapes, *structs], ref_template=REF + "{name}")
    refs = dict(zip(structs, schemas[len(shapes) :], strict=True))
    for cls, struct in structs.items():
        _describe(components[refs[cls]["$ref"].removeprefix(REF)], struct, refs)
    text = json.dumps([schemas[: len(shapes)], components])
    for cls in structs:
        # Where two structs have one name, msgspec tells them apart by their Python paths.
        module = cls.__module__.rpartition(".")[2]
        text = text.replace(f'{cls.__module__}.{cls.__name__}"', f'{module.title()}{cls.__name__}"')
    named, components = json.loads(text)
    return named, components


def _structs_in(shape: types.Type) -> Iterator[types.StructType]:
    """Every struct that a type holds, at any depth."""
    match shape:
        case types.StructType():
            yield shape
            for field in shape.fields:
                yield from _structs_in(field.type)
        case types.UnionType():
            for option in shape.types:
                yield from _structs_in(option)
        case types.CollectionType():
            yield from _structs_in(shape.item_type)


def _describe(schema: Json, struct: types.StructType, refs: dict[type, Json]) -> None:
    """Adds its fields' docstrings to a struct's schema."""
    properties = schema["properties"]
    texts = {name: text for cls in reversed(struct.cls.__mro__) for name, text in _field_docstrings(cls).items()}
    for field in struct.fields:
        if later := _CHECKED_AS.get((struct.cls, field.name)):
            properties[field.encode_name] = {"allOf": [refs[shape] for shape in later]}
        if field.name in texts:
            properties[field.encode_name]["description"] = texts[field.name]
    if struct.tag_field:
        schema["title"] = struct.tag
        properties[struct.tag_field]["description"] = "Says which kind of object this is."


@cache
def _field_docstrings(cls: type) -> dict[str, str]:
    """The docstring under each field of a class, read from the source, since Python does not keep them."""
    texts = {}
    if cls.__module__.startswith("gateway."):
        for pair in pairwise(_classes(inspect.getfile(cls))[cls.__name__].body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    texts[name] = " ".join(text.split())
    return texts


@cache
def _classes(path: str) -> dict[str, ast.ClassDef]:
    """The syntax tree of each class in a source file, by name."""
    return {node.name: node for node in ast.parse(Path(path).read_bytes()).body if isinstance(node, ast.ClassDef)}
