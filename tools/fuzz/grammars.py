"""Grammars in GBNF and Lark. A plain recogniser judges GBNF both ways: what is written, and what is allowed."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from openllm_core.backend import Constraint
from tools.fuzz._constraints import TAG, Walker, damaged

Item = tuple[str, str]
"""A terminal or a rule's name, and a count."""
Rules = dict[str, list[list[Item]]]

_TERMINALS = {
    **{json.dumps(text): re.escape(text) for text in ["a", "b", "ab", "aab", "éde", "è", "\n", '"', TAG, ""]},
    **{chars: chars for chars in ["[a-c]", "[^a]", r"[^\u0000-\u001f]", r"[\]\x62-]", "[é日]"]},
    ".": "(?s:.)",
}
"""Each in GBNF, and for `re`."""
_COUNTS = {"": (1, 1), "?": (0, 1), "*": (0, 99), "+": (1, 99), "{2}": (2, 2), "{1,3}": (1, 3), "{2,}": (2, 99)}
_NAMES = ["root", "start", "Item", "item", "2nd-part"]
_LETTERS = ["a", "b", "c", "ab", "é", "è", "de", "\n"]
_MAX_JUDGED_LENGTH = 16
_LARK_EXTRAS = [
    "%ignore / +/",
    'x: %json {"type": "integer"}',
    'x[stop="b"]: /.*/',
    "x[max_tokens=2]: /a+/",
    "x[lazy]: /.*b/",
    f"x: {TAG} | <[3-90]>",
    "x: X\nX: /[a-c]+/ & ~/.*b/",
    'x: %lark {\nstart: "a"+\n}',
]


def prepare(folder: Path) -> Callable[[random.Random], None]:
    walker = Walker()

    def try_one(generator: random.Random) -> None:
        rules = _rules(generator)
        if generator.random() < 0.5:
            source = generator.choices([_gbnf(rules), _lark(rules, generator), _huge(generator)], [4, 6, 1])[0]
            source = damaged(source, generator) if generator.random() < 0.6 else source
            if root := walker.compile(Constraint("grammar", source)):
                walker.outputs(root, generator)
            return
        source = _gbnf(rules)
        root = walker.compile(Constraint("grammar", source))
        assert root, source
        for text in walker.outputs(root, generator, may_dead_end=False):
            assert len(text) > _MAX_JUDGED_LENGTH or _is_sentence(rules, text), (source, text)
        texts = ["".join(generator.choices(_LETTERS, k=generator.randint(0, 4))) for _ in range(12)]
        for text in texts:
            assert walker.allows(root, text) == _is_sentence(rules, text), (source, text)

    return try_one


def _rules(generator: random.Random) -> Rules:
    """Each rule's first alternative names only later rules, so every rule can end."""
    names = _NAMES[: generator.randint(1, len(_NAMES))]

    def alternative(known: list[str]) -> list[Item]:
        symbols = generator.choices([*_TERMINALS, *known * 3], k=generator.randint(1, 3))
        return [(symbol, generator.choice([*_COUNTS, *[""] * 8])) for symbol in symbols]

    return {
        name: [alternative(names[number + 1 :]), *(alternative(names) for _ in range(generator.randint(0, 2)))]
        for number, name in enumerate(names)
    }


def _gbnf(rules: Rules) -> str:
    bodies = {name: " |\n ".join(" ".join(map("".join, items)) for items in rule) for name, rule in rules.items()}
    return "".join(f"{name} ::= {body} # start: a comment\n" for name, body in bodies.items())


def _lark(rules: Rules, generator: random.Random) -> str:
    def symbol(name: str) -> str:
        return f"r{_NAMES.index(name)}" if name in rules else name if name[0] == '"' else f"/{name}/"

    lines = [
        f"{symbol(name)}: " + " | ".join(" ".join(symbol(each) + count for each, count in items) for items in rule)
        for name, rule in rules.items()
    ]
    extra = generator.choice(_LARK_EXTRAS)
    return "\n".join(["start: r0" + " x r0" * extra.startswith("x"), *lines, extra])


def _huge(generator: random.Random) -> str:
    size = int(10 ** generator.uniform(1, 4.3))
    link = generator.choice(["{0}", '"a" {0}', "{0} {0}", '{0} | {0} "b"', "({0})*", '"(" {0} ")" | "x"'])
    start, name, sign = generator.choice([("root", "a", "::="), ("start", "a", ":"), ("start", "A", ":")])
    chain = "".join(f"{name}{number} {sign} {link.format(f'{name}{number + 1}')}\n" for number in range(size))
    return generator.choice(
        [
            f'{start} {sign} {name}0\n{chain}{name}{size} {sign} "b"',
            f'{start} {sign} {"(" * size}"a"{")+" * size}',
            f'{start} {sign} "x" | "y" ("a"{{{size}}}){{{size}}}',
            f'{start} {sign} s\ns {sign} s s s | s s | "a" | "b"',
        ]
    )


def _is_sentence(rules: Rules, text: str) -> bool:
    """Grow the set of places where each rule can end, for each place where it begins, until nothing is added."""
    ends: dict[tuple[str, int], set[int]] = defaultdict(set)
    for terminal, pattern in _TERMINALS.items():
        for start in range(len(text) + 1):
            if found := re.compile(pattern).match(text, start):
                ends[terminal, start] = {found.end()}

    def after(items: list[Item], places: set[int]) -> set[int]:
        for symbol, count in items:
            least, most = _COUNTS[count]
            reached = set() if least else set(places)
            for repeats in range(1, min(most, len(text) + least) + 1):
                places = {end for place in places for end in ends[symbol, place]}
                reached |= places if repeats >= least else set()
            places = reached
        return places

    size = -1
    while size != (size := sum(map(len, ends.values()))):
        for name, rule in rules.items():
            for start in range(len(text) + 1):
                ends[name, start].update(*[after(items, {start}) for items in rule])
    return len(text) in ends["root", 0]
