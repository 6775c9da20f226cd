"""Regular expressions and choices. Python's `re` judges the outputs."""

import random
import re
from collections.abc import Callable
from pathlib import Path

from openllm.text.response_format import read_response_format
from openllm_core.backend import Constraint
from tools.fuzz._constraints import TAG, Walker, damaged

_ATOMS = [
    *"abc0 /é日.",
    "e\u0301",
    TAG,
    "</s>",
    "beyond",
    "[a-c]",
    "[^a]",
    "[0-9]",
    r"\.",
    r"\\",
    r"\n",
    r"\x00",
    r"\/",
]
_COUNTS = ["*", "+", "?", "{2}", "{0,3}", "{2,}", "*?"]


def prepare(folder: Path) -> Callable[[random.Random], None]:
    walker = Walker()

    def try_one(generator: random.Random) -> None:
        kind = generator.choices(["sound", "choice", "damaged", "huge"], [10, 3, 6, 1])[0]
        if kind == "choice":
            choices = ["".join(generator.choices(_ATOMS, k=generator.randint(0, 4))) for _ in range(3)]
            constraint = read_response_format({"type": "choice", "choice": choices}).constraint
            pattern = "|".join(map(re.escape, choices))
        else:
            pattern = _huge(generator) if kind == "huge" else _pattern(generator, 3)
            constraint = Constraint("regex", damaged(pattern, generator) if kind == "damaged" else pattern)
        assert constraint is not None
        is_sound = kind in ("sound", "choice")
        root = walker.compile(constraint)
        assert root or not is_sound, constraint
        for text in walker.outputs(root, generator, may_dead_end=not is_sound) if root else ():
            assert not is_sound or re.fullmatch(pattern, text), (pattern, text)

    return try_one


def _pattern(generator: random.Random, depth: int, *, may_repeat: bool = True) -> str:
    """It has no repeat within a repeat, on which `re` might take for ever."""
    if not depth or generator.random() < 0.2:
        return generator.choice(_ATOMS)
    if may_repeat and generator.random() < 0.3:
        return f"(?:{_pattern(generator, 1, may_repeat=False)}){generator.choice(_COUNTS)}"
    parts = [_pattern(generator, depth - 1) for _ in range(generator.randint(2, 3))]
    return f"({generator.choice(['', '', '|']).join(parts)})"


def _huge(generator: random.Random) -> str:
    size, atom = int(10 ** generator.uniform(1, 4.5)), generator.choice([*_ATOMS, r"\w", r"\pL"])
    return generator.choice(
        [
            "(" * size + atom + ")*" * size,
            f"{atom}?" * size + atom * size,
            rf"({atom}+\s?){{1,{size}}}",
            f"x|y((({atom}){{{size}}}){{{size}}}){{{size}}}",
            f"[ab]*a[ab]{{{size}}}",
            "|".join(f"{number}{atom}" for number in range(size)),
        ]
    )
