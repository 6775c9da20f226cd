"""Rewrites a JSON schema where llguidance would let an invalid value through, or refuse a usual one."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any, TypeGuard
from urllib.parse import unquote

import llguidance

Part = dict[str, Any]

OBJECTION = "cannot be enforced, since "
"""What follows it in an error of llguidance's is our own reason."""

_HOLD_DEFINITIONS = ("$defs", "definitions")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", *_HOLD_DEFINITIONS)
_HOLD_VALUES = ("const", "enum", "default", "examples", "x-guidance")
_COMBINE = frozenset(["anyOf", "oneOf", "$ref", "patternProperties"])
_MAY_HOLD_STEPS = frozenset(
    ["multipleOf", "properties", "additionalProperties", "items", "prefixItems", "additionalItems"]
)
_EXACT_BELOW = 2**53
"""llguidance reads every number as a 64-bit float."""
_WIDEST = 2**63 - 2048
"""It writes the digits of a range through 64-bit integers."""
_NEAREST_TO_ZERO = 1e-30
_SHORT_ESCAPES = 'nrbtf\\"'
_NEEDS_LONG_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")

_YEAR = "(?:[1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"(?:{_YEAR}-(?:1.-..|0[13-9]-..|02-[01].|02-2[0-8])|(?:..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_REAL_TIME = "..:..:[0-5]"
_CALENDAR = {"date": f"^{_REAL_DAY}", "time": f"^{_REAL_TIME}", "date-time": f"^{_REAL_DAY}.{_REAL_TIME}"}
"""Its own formats have a year 0, a 29th of February in every year, and a leap second in every minute."""


def enforceable(schema: Any, style: dict[str, Any]) -> Part:
    """Change the schema in place, so that all that llguidance allows for it was valid before."""
    if isinstance(schema, bool):
        schema = {} if schema else {"allOf": [False]}
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object.")
    parts = list(parts_of(schema))
    options = {"lenient": False, "coerce_one_of": False}
    # A further key could be a listed one in another spelling, such as "\u0061" for "a", with any value.
    has_free_keys = any(map(_has_listed_and_free_keys, parts))
    reach = _Reach(schema, parts) if _overflows(_steps(parts)) else None
    for part in parts:
        if not isinstance(part.get("items"), list):
            part.pop("additionalItems", None)  # It means nothing here, and llguidance would ignore prefixItems.
        _keep_to_the_calendar(part)
        try:
            _check_key_count(part)
            _check_constants(part, has_long_escapes=not has_free_keys)
            _narrow_bounds(part)
            _check_step(part)
            if reach:
                _check_combined_steps(part, reach)
        except ValueError as error:
            part["type"] = f"{OBJECTION}{error}"  # llguidance quotes a wrong type, and only if the part is used.
    escapes = {"json_allowed_escapes": _SHORT_ESCAPES} if has_free_keys else {}
    return schema | {"x-guidance": style | options | escapes}


def parts_of(schema: Any, skipped: Collection[str] = _HOLD_VALUES) -> Iterator[Part]:
    """All that may be a schema. A `$ref` can point under any key."""
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                if key not in skipped:
                    pending += value.values() if key in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict) else [value]


def _has_listed_and_free_keys(part: Part) -> bool:
    is_open = part.get("additionalProperties") is not False
    return is_open and any(part.get(key) for key in ("properties", "patternProperties", "required"))


def _keep_to_the_calendar(part: Part) -> None:
    name, others = part.get("format"), part.get("allOf", [])
    if isinstance(name, str) and name in _CALENDAR and isinstance(others, list):
        part["allOf"] = [*others, {"pattern": _CALENDAR[name]}]


def _check_key_count(part: Part) -> None:
    """A grammar counts keys, but cannot tell one from another."""
    least, required = part.get("minProperties"), part.get("required")
    num_required = len(set(map(str, required))) if isinstance(required, list) else 0
    if _is_number(least) and least > num_required + 1:
        raise ValueError(f"one key written twice would meet minProperties: {least}. List the keys in required.")


def _steps(parts: list[Part]) -> list[Decimal]:
    steps = [part.get("multipleOf") for part in parts]
    return [abs(Decimal(repr(step))).normalize() for step in steps if _is_number(step) and 0 < abs(step) < math.inf]


def _overflows(steps: list[Decimal]) -> bool:
    """Whether a product of two common multiples may pass the 32 bits in which llguidance works it out."""
    scale = 10 ** max(map(_num_decimals, steps), default=0)
    return math.lcm(*(int(step * scale) for step in steps)) >= 2**16


def _num_decimals(step: Decimal) -> int:
    return max(-int(step.as_tuple().exponent), 0)


def _check_step(part: Part) -> None:
    """llguidance keeps a remainder in 32 bits, digit by digit."""
    for step in _steps([part]):
        scale = 10 ** _num_decimals(step)
        if step * scale > 1 and 10 * (step + 1) * scale >= 2**32:
            raise ValueError(f"multipleOf: {step:f} has too many digits. Use a string's pattern.")


class _Reach:
    """Finds the values of multipleOf that a part holds, itself or through `$ref`s."""

    def __init__(self, root: Part, parts: list[Part]) -> None:
        self._root = root
        self._all_steps = _steps(parts)
        self._has_one_base = not any(isinstance(part.get(key), str) for part in parts[1:] for key in ("$id", "id"))
        self._targets: dict[str, tuple[list[Decimal], list[str]]] = {}

    def steps(self, part: Any) -> list[Decimal]:
        steps, pending = self._steps_and_refs(part)
        seen: set[str] = set()
        while pending:
            if (ref := pending.pop()) not in seen:
                seen.add(ref)
                if ref not in self._targets:
                    self._targets[ref] = self._follow(ref)
                steps += self._targets[ref][0]
                pending += self._targets[ref][1]
        return steps

    def _follow(self, ref: str) -> tuple[list[Decimal], list[str]]:
        """What is no plain JSON pointer from the root may lead anywhere."""
        start, *keys = unquote(ref).split("/")
        if start == "#" and self._has_one_base:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                target: Any = self._root
                for key in keys:
                    target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
                return self._steps_and_refs(target)
        return self._all_steps, []

    @staticmethod
    def _steps_and_refs(part: Any) -> tuple[list[Decimal], list[str]]:
        inside = list(parts_of(part, _HOLD_VALUES + _HOLD_DEFINITIONS))
        return _steps(inside), [each["$ref"] for each in inside if isinstance(each.get("$ref"), str)]


def _check_combined_steps(part: Part, reach: _Reach) -> None:
    """The values of multipleOf meet wherever two schemas apply to one value."""
    members = part.get("allOf")
    sides = [{key: part[key]} for key in _COMBINE & part.keys()] + (members if isinstance(members, list) else [])
    if own := {key: part[key] for key in _MAY_HOLD_STEPS & part.keys()}:
        sides.append(own)
    if len(sides) > 1:
        meeting = [steps for steps in map(reach.steps, sides) if steps]
        if len(meeting) > 1 and _overflows([step for steps in meeting for step in steps]):
            raise ValueError("its values of multipleOf are too large to be combined. Give only their common multiple.")


def _check_constants(part: Part, *, has_long_escapes: bool) -> None:
    pending = [part.get("const"), part.get("enum")]
    while pending:
        value = pending.pop()
        if isinstance(value, list | dict):
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, str) and not has_long_escapes and _NEEDS_LONG_ESCAPE.search(value):
            raise ValueError(f"{value!r:.60} has a control character. Set additionalProperties to false throughout.")
        elif _is_number(value) and not _is_written_exactly(value):
            raise ValueError(f"the number {value!r:.60} has too many digits to be written exactly. Make it a string.")


def _is_written_exactly(number: float) -> bool:
    if isinstance(number, int) and abs(number) <= _EXACT_BELOW:
        return True
    if abs(number) > _WIDEST:
        return False
    grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps({"const": number}))
    written = llguidance.LLMatcher(llguidance.LLTokenizer("byte", slices=[]), grammar, log_level=0).compute_ff_bytes()
    return bool(written) and json.loads(written) == number


def _narrow_bounds(part: Part) -> None:
    """Move each bound inwards, to where llguidance keeps it."""
    moved = []
    for inclusive, exclusive, inwards in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        if part.get(exclusive) is True and inclusive in part:  # as draft 4 writes it
            part[exclusive] = part.pop(inclusive)
        for key in (inclusive, exclusive):
            if _is_number(bound := part.get(key)):
                part[key] = inwards * _raised(
                    inwards * bound, is_exclusive=key == exclusive, is_integer=_is_integer(part)
                )
                moved += [bound] * (part[key] != bound)
    lowest = max(filter(_is_number, map(part.get, ("minimum", "exclusiveMinimum"))), default=-_WIDEST)
    highest = min(filter(_is_number, map(part.get, ("maximum", "exclusiveMaximum"))), default=_WIDEST)
    if moved and lowest > highest and abs(moved[0]) >= _EXACT_BELOW:
        raise ValueError(f"the bound {moved[0]!r:.60} has too many digits to be kept exactly. Use a string's pattern.")


def _raised(minimum: float, *, is_exclusive: bool, is_integer: bool) -> float:
    if abs(minimum) < _EXACT_BELOW:
        # Between a whole number and less than the next, it allows the whole number even where that is excluded.
        if is_exclusive and not is_integer and minimum >= 0 and minimum % 1 == 0:
            return max(minimum + 4 * math.ulp(minimum), _NEAREST_TO_ZERO)
        return minimum
    if abs(minimum) > _WIDEST:
        return -_WIDEST if minimum < 0 else 2**63
    nearest = float(minimum)
    if not is_exclusive and nearest == minimum == Decimal(repr(nearest)):
        return int(nearest)
    return int(nearest + 2 * math.ulp(nearest))


def _is_integer(part: Part) -> bool:
    return bool(part.get("type") == "integer")


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
