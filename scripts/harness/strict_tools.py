"""Fifty tools whose schemas use every keyword that a grammar enforces, and a way to sample calls of them.

Most values are bounded, since a tiny model would go on for ever.
"""

import json
from collections.abc import Iterator
from typing import Any

import jsonschema

from scripts.harness.runs import Document
from scripts.harness.server import Endpoint


def text(most: int = 6, **more: Any) -> Document:
    return {"type": "string", "maxLength": most, **more}


def record(optional: str = "", **fields: Any) -> Document:
    required = [name for name in fields if name not in optional.split()]
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def array(items: Any, least: int = 0, most: int = 3) -> Document:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def ref(name: str) -> Document:
    return {"$ref": f"#/$defs/{name}"}


NULL, FLAG = {"type": "null"}, {"type": "boolean"}
DIGIT, COLOUR = {"type": "integer", "minimum": 0, "maximum": 9}, {"type": "string", "enum": ["red", "green"]}
SHAPES = [record(kind={"const": "circle"}, size=DIGIT), record(kind={"const": "label"}, size=text(3, pattern=r"^\d+$"))]
TREE = record("children", name=COLOUR, children=array(ref("tree"), 0, 1))
ODD_NAMES: Document = {"a b": FLAG, 'é"\\': DIGIT, "-i": NULL, "$ref": COLOUR}
SCHEMAS: dict[str, Document] = {
    "nothing": record(),
    "enum_under_any_of": record(a={"anyOf": [COLOUR, NULL]}),
    "enum_with_null": record(a={"type": ["string", "null"], "enum": ["on", "off", None]}),
    "enum_of_all_types": record(a={"enum": ["1", 1, 2.5, True, None, [1], {"a": "é"}, "", " x\n"]}),
    "enum_cut_by_type": record(a={"type": "integer", "enum": ["a", 1, 50, 2.5], "maximum": 9}),
    "constants": record(a={"const": 'say "a"\\'}, b={"const": 2**70}, c={"const": {"x": [None]}}),
    "pattern": record(a={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}),
    "pattern_anywhere": record(a=text(5, pattern="ab")),
    "pattern_at_either_end": record(a=text(4, pattern=r"^x|\.c$")),
    "pattern_with_quotes": record(a={"type": "string", "pattern": r'^["\\/\n]{3}$'}),
    "pattern_or_null": record(a={"type": ["string", "null"], "pattern": "^#[0-9a-f]{3}$"}),
    "two_patterns": record(a={"allOf": [text(4, pattern="^[a-c]+$"), {"pattern": "b$"}]}),
    "lengths": record(a=text(4, minLength=4), b=text(0)),
    "long_string_or_null": record(a=text(7, minLength=6) | {"type": ["string", "null"]}),
    "string_or_integer": record(a={"anyOf": [text(3, minLength=3), DIGIT]}),
    "string_or_list": record(a={"anyOf": [text(), array(COLOUR)]}),
    "string_or_object": record(a={"oneOf": [text(), record(b=FLAG)]}),
    "dates": record(a={"type": "string", "format": "date"}, b={"type": "string", "format": "date-time"}),
    "times": record(a={"type": "string", "format": "time"}, b=text(9, format="duration")),
    "addresses": record(a={"type": "string", "format": "ipv4"}, b={"type": "string", "format": "ipv6"}),
    "names": record(a=text(12, format="email"), b=text(9, format="hostname"), c=text(12, format="uri")),
    "uuid": record(a={"type": "string", "format": "uuid"}),
    "integers": record(a={"type": "integer", "exclusiveMinimum": -3, "exclusiveMaximum": 120}),
    "multiples": record(a={"type": "integer", "minimum": -50, "maximum": 500, "multipleOf": 7}),
    "fractions": record(a={"type": "number", "minimum": -0.5, "maximum": 2.25}),
    "wide_integer": record(a={"type": "integer", "format": "int64", "minimum": 0, "maximum": 2**63 - 1}),
    "flags": record("b c", a=FLAG, b=NULL, c={"type": ["boolean", "null"]}),
    "optional": record("a b c d", a=DIGIT, b=COLOUR, c=FLAG, d=text()),
    "arrays": record(a=array(DIGIT, 2, 4), b=array(array(FLAG, 1, 2), 0, 2)),
    "tuple": record(a={"type": "array", "prefixItems": [COLOUR, DIGIT, FLAG], "items": False, "minItems": 2}),
    "tuple_with_rest": record(a=array(FLAG, 3, 4) | {"prefixItems": [DIGIT]}),
    "list_of_objects": record(a=array(record("new", old=text(), new=text()), 1, 2)),
    "nested": record(a=record("c", b=record(d=COLOUR), c=DIGIT)),
    "references": record(a=ref("colour"), b=ref("pair")) | {"$defs": {"colour": COLOUR, "pair": array(ref("colour"))}},
    "reference_to_a_sibling": record(a=DIGIT, b={"$ref": "#/properties/a", "minimum": 5}),
    "anchor": record(a={"$ref": "#hue"}) | {"$defs": {"colour": COLOUR | {"$anchor": "hue"}}},
    "recursive": record(a=ref("tree")) | {"$defs": {"tree": TREE}},
    "recursive_root": record("next", a=FLAG, next={"anyOf": [NULL, {"$ref": "#"}]}),
    "root_reference": ref("tree") | {"$defs": {"tree": TREE}},
    "root_any_of": {"anyOf": SHAPES},
    "root_one_of": {"type": "object", "oneOf": SHAPES},
    "root_all_of": {"allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, {"properties": {"a": {"minimum": 7}}}]},
    "one_or_the_other": record("a b", a=DIGIT, b=COLOUR) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "tagged_union": record(a={"oneOf": [ref("a"), ref("b")]}) | {"$defs": dict(zip("ab", SHAPES, strict=True))},
    "counted": record("a b c", a=DIGIT, b=FLAG, c=COLOUR) | {"minProperties": 2, "maxProperties": 2},
    "map": {"type": "object", "additionalProperties": DIGIT, "propertyNames": text(3), "maxProperties": 2},
    "map_of_listed_names": record(a={"additionalProperties": FLAG, "propertyNames": COLOUR, "maxProperties": 2}),
    "pattern_names": record(x1=DIGIT) | {"patternProperties": {"^x[0-2]$": {"enum": [1, "a"]}, "^y$": FLAG}},
    "forbidden": record("b c", a=FLAG, b=False, c=text(1, minLength=2)),
    "odd_names": record(**ODD_NAMES),
}


def sampled_call(server: Endpoint, name: str, schema: Document, seed: int, limit: int = 300) -> Document | None:
    """The arguments of a call, held to `jsonschema`. There are none if the limit cut it."""
    tool = {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    request: Document = {"messages": [{"role": "user", "content": "Call it."}], "reasoning_effort": "none"}
    request |= {"tools": [tool], "tool_choice": tool, "temperature": 1 + seed % 3, "seed": seed, "max_tokens": limit}
    (choice,) = server.post("/v1/chat/completions", request)["choices"]
    if choice["finish_reason"] == "length":
        return None
    (call,) = choice["message"]["tool_calls"]
    arguments: Document = json.loads(call["function"]["arguments"])
    jsonschema.validate(arguments, schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    return arguments


def sampled_calls(server: Endpoint, seeds: range) -> Iterator[tuple[str, Document | None]]:
    for name, schema in SCHEMAS.items():
        for seed in seeds:
            yield name, sampled_call(server, name, schema, seed)
