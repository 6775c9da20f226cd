"""JSON schemas, alone and as a tool's parameters. The package `jsonschema` judges the outputs."""

import contextlib
import json
import random
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]

from openllm.text.response_format import schema_constraint
from openllm_core.backend import Constraint
from openllm_core.json_schemas import closed
from tools.fuzz._constraints import TAG, Walker, damaged

_NUMBERS = [0, 1, 2, 7, 10, 100, 0.5, 0.1, 0.25, 0.99, 1.0, 1e-7, 0.1 + 0.2, 2**31, 2**53 + 1, 10**18, 2**63 - 1, 1e300]
_KEYS = ["a", "b", "ab", "é", '"', "\n", "\x01", TAG]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_PATTERNS = ["^[ab]$", "^a", "b$", "^[0-9]{2,3}$", "a|b", "^a|b$", "^(ab)*$", '^[^a]"', "^é+$"]
_FORMATS = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])


def prepare(folder: Path) -> Callable[[random.Random], None]:
    walker = Walker()

    def try_one(generator: random.Random) -> None:
        kind = generator.choices(["sound", "tool", "damaged", "huge"], [30, 4, 8, 1])[0]
        schema = _schema(generator, 2) | {"$defs": {"part": _schema(generator, 0)}}
        if kind == "tool":
            schema = closed(schema | {"type": "object"})
        source = _huge(generator) if kind == "huge" else schema_constraint(schema).source
        source = damaged(source, generator) if kind == "damaged" else source
        root = walker.compile(Constraint("json_schema", source))
        for text in walker.outputs(root, generator, may_dead_end=kind == "damaged") if root else ():
            json.loads(text)
            if kind in ("sound", "tool") and (value := _exactly(text)) is not ...:
                judged = _exactly(source.replace('$"', r'\\Z"'))  # Python's $ also matches before a last newline.
                errors = jsonschema.Draft202012Validator(judged, format_checker=_FORMATS).iter_errors(value)
                assert not (messages := [error.message for error in errors]), (source, text, messages)

    return try_one


def _exactly(text: str) -> Any:
    """The value with no number rounded, or `...` if it has an exponent that is too large to judge."""

    def number(written: str) -> Fraction | int:
        if len(written.lower().partition("e")[2].lstrip("+-")) > 3:
            raise OverflowError
        value = Fraction(written)
        return int(value) if value.denominator == 1 else value

    with contextlib.suppress(OverflowError):
        return json.loads(text, parse_float=number)
    return ...


def _schema(generator: random.Random, depth: int) -> dict[str, Any]:
    def number() -> float:
        return generator.choice(_NUMBERS) * generator.choice([1, 1, -1])

    def value() -> Any:
        return generator.choice([number(), number(), generator.choice(_KEYS), None, True, [number()], {"a": number()}])

    def part() -> Any:
        simple = [True, False, {"const": 1}, {"type": "boolean"}]
        return _schema(generator, depth - 1) if depth and generator.random() < 0.7 else generator.choice(simple)

    def some(make: Callable[[], Any]) -> Callable[[], list[Any]]:
        return lambda: [make() for _ in range(generator.randint(1, 3))]

    def count() -> int:
        return generator.randint(0, 3)

    bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
    numeric = bounds | {
        "multipleOf": lambda: generator.choice(
            [2, 3, 10, 0.5, 0.01, 0.07, 65537, 99991, 10**9, 2**32 - 5, 2**-10, 1e-10, 1000.5]
        )
    }
    by_type: dict[str, dict[str, Callable[[], Any]]] = {
        "integer": numeric,
        "number": numeric,
        "string": {
            **dict.fromkeys(["minLength", "maxLength"], count),
            "pattern": lambda: generator.choice(_PATTERNS),
            "format": lambda: generator.choice(sorted(_FORMATS.checkers)),
        },
        "array": {
            "minItems": count,
            "maxItems": count,
            "items": part,
            "prefixItems": some(part),
            "additionalItems": part,
        },
        "object": {
            **dict.fromkeys(["minProperties", "maxProperties"], count),
            "properties": lambda: {key: part() for key in generator.sample(_KEYS, 2)},
            "patternProperties": lambda: {generator.choice(_PATTERNS): part()},
            "additionalProperties": part,
            "required": lambda: generator.sample(_KEYS, count()),
        },
    }
    name = generator.choice([*_TYPES, *by_type, *by_type])

    def alike() -> Any:
        keywords = by_type.get(name, {})
        return {key: make() for key, make in keywords.items() if generator.random() < 0.35}

    general = {"enum": some(value), "const": value, **{key: some(alike) for key in ("allOf", "anyOf", "oneOf")}}
    general |= {"$ref": lambda: "#/$defs/part"} if depth else {}
    pairs = [("type", name), *alike().items(), *((key, general[key]()) for key in general if generator.random() < 0.08)]
    return dict(generator.sample(pairs, len(pairs)))


def _huge(generator: random.Random) -> str:
    size = int(10 ** generator.uniform(1, 4.3))
    link = generator.choice(["@", '{"items": @}', '{"allOf": [@, @]}', '{"anyOf": [@, @]}', '{"properties": {"a": @}}'])
    chain = [f'"d{number}": ' + link.replace("@", f'{{"$ref": "#/$defs/d{number + 1}"}}') for number in range(size)]
    return generator.choice(
        [
            f'{{"$ref": "#/$defs/d0", "$defs": {{{", ".join(chain)}, "d{size}": {{"type": "null"}}}}}}',
            '{"items": ' * size + "true" + "}" * size,
            json.dumps({"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(size)}}),
            json.dumps({"type": "array", generator.choice(["minItems", "maxItems"]): size**2}),
            json.dumps({"type": "string", "pattern": "^a*$", "minLength": size**2}),
            json.dumps({"enum": list(range(size))}),
        ]
    )
