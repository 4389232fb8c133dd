"""Have a real model answer under ten JSON schemas, and hold its answers to Python's `jsonschema`.

usage: python3 -m scripts.check.schemas DRAFTREE [FLAGS FOR RUN]

It fails if a sampled answer that ended by itself is invalid, or if the same greedy text takes more steps with a schema.
"""

import json
import sys
import tempfile
from itertools import accumulate
from os.path import commonprefix
from pathlib import Path

import jsonschema

from scripts.harness.runs import Document, batch

SEEDS = 5
TEXT, WHOLE = {"type": "string", "maxLength": 40}, {"type": "integer"}


def record(**fields: Document) -> Document:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def array(items: Document, least: int, most: int) -> Document:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


FOLDER = record(name=TEXT, children=array({"$ref": "#/$defs/folder"}, 0, 2))
SHAPES = [record(kind={"const": "circle"}, radius={"type": "number"}), record(kind={"const": "square"}, side=WHOLE)]
SCHEMAS: dict[str, Document] = {
    "a baker": record(name=TEXT, age=WHOLE | {"minimum": 18, "maximum": 99}, is_retired={"type": "boolean"}),
    "some rivers": array(TEXT, 2, 4),
    "the mood of 'What a lovely day'": record(mood={"enum": ["glad", "sad", "neither"]}),
    "a price": record(amount={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}, unit={"const": "€"}),
    "a part number": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}),
    "a birthday": record(day={"type": "string", "format": "date"}, note={"type": ["string", "null"], "maxLength": 30}),
    "a folder with two files": {"$defs": {"folder": FOLDER}, "$ref": "#/$defs/folder"},
    "a shape": {"anyOf": SHAPES},
    "a city with its population": {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False, "minItems": 2},
    "an order of fruit": record(lines=array(record(item=TEXT, count=WHOLE | {"multipleOf": 6}), 1, 3)),
}


def steps_to(document: Document, tokens: int) -> int:
    return sum(made < tokens for made in accumulate(document["stats"]["step_tokens"], initial=1))


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sampled, greedy = [], []
    with tempfile.TemporaryDirectory() as name:
        for index, (topic, schema) in enumerate(SCHEMAS.items()):
            Path(name, str(index)).write_text(json.dumps(schema))
            held = ["--json-schema", f"{name}/{index}"]
            sampled += [[f"Give {topic} as JSON.", *held, "--temp", "1", "--seed", str(seed)] for seed in range(SEEDS)]
            opening = ["--raw", f"JSON Schema: {json.dumps(schema)}\nAn instance, for {topic}, in one line:\n"]
            greedy += [[*opening, "-n", "32", *held], [*opening, "-n", "32"]]
        command = [sys.argv[1], "run", "-n", "96", *sys.argv[2:], "--budget", "3"]
        answers, pairs = batch(command, sampled), batch(command, greedy)

    schemas = [schema for schema in SCHEMAS.values() for _ in range(SEEDS)]
    whole = [pair for pair in zip(answers, schemas, strict=True) if pair[0]["finish_reason"] != "length"]
    for answer, schema in whole:
        jsonschema.validate(json.loads(answer["text"]), schema, format_checker=jsonschema.FormatChecker())
    print(f"{len(whole)} answers are valid, and {len(answers) - len(whole)} were cut off")

    shared = [len(commonprefix([pairs[at]["tokens"], pairs[at + 1]["tokens"]])) for at in range(0, len(pairs), 2)]
    held_steps, free_steps = (sum(map(steps_to, pairs[side::2], shared)) for side in (0, 1))
    print(f"The same {sum(shared)} tokens took {held_steps} steps with a schema, and {free_steps} without")
    sys.exit(not whole or not free_steps or held_steps > free_steps)


if __name__ == "__main__":
    main()
