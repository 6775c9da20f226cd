"""What the targets for constraints share: a vocabulary, random walks through a constraint, and damage to a source."""

import asyncio
import contextlib
import random

import numpy as np
import tokenizers

from openllm.engine.constraints.grammar import Grammar, GrammarCompiler
from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError

TAG = "<think>"
"""An added token, which is special to llguidance and not to its tokenizer."""

_CORPUS = ['{"a": [1, 2.5, -30], "b": {"c": "abc", "é": null}, "ab": true, "d": false} ab ba aab cab 00 99 <b> 日本']
_LIMITS = ("takes more than", "nests too deeply", "too complex")
_MAX_TOKENS = 80
_NUM_WALKS = 4


class Walker:
    """Stands in for a model that picks any allowed token."""

    def __init__(self) -> None:
        tokenizer = self._tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=320, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(_CORPUS, trainer)
        tokenizer.add_tokens([TAG, "beyond"])
        self._ids = tokenizer.get_vocab()
        self._size = tokenizer.get_vocab_size() - 1  # The model lacks the last token.
        # So that outputs end, and hold what a constraint mentions more often than chance would have it.
        liked = {"</s>": 60, '"': 40, "}": 20, "]": 20, ",": 10, "\\": 10, "u": 10} | dict.fromkeys("abc0169.", 8)
        self._weights = np.array([liked.get(tokenizer.id_to_token(id_) or "", 1) for id_ in range(self._size)])
        compiler = GrammarCompiler.from_json(tokenizer.to_str, self._size)
        assert compiler is not None
        self._compiler = compiler

    def compile(self, constraint: Constraint) -> Grammar | None:
        """None for a refusal."""
        with contextlib.suppress(ValidationError):
            return asyncio.run(self._compiler.compile(constraint))
        return None

    def outputs(self, root: Grammar, generator: random.Random, *, may_dead_end: bool = True) -> list[str]:
        """Those of a few walks that ended."""
        texts = []
        for _ in range(_NUM_WALKS):
            try:
                texts.append(self._walk(root.fork(), generator))
            except ValidationError as error:
                is_dead_end = "no token of this model can go on" in str(error) or "would end the reply" in str(error)
                if not (may_dead_end and is_dead_end) and not any(limit in str(error) for limit in _LIMITS):
                    raise AssertionError(root.process.constraint) from error
        return [text for text in texts if text is not None]

    def allows(self, root: Grammar, text: str) -> bool:
        grammar = root.fork()
        try:
            for letter in self._tokenizer.pre_tokenizer.pre_tokenize_str(text)[0][0] if text else "":
                grammar.append(self._ids[letter])
            return grammar.may_end()
        except ValidationError:
            return False

    def _walk(self, grammar: Grammar, generator: random.Random) -> str | None:
        token_ids: list[int] = []
        while len(token_ids) < _MAX_TOKENS:
            logits = np.zeros(self._size, np.float32)
            grammar.mask(logits, [0])
            [token_id] = generator.choices(range(self._size), self._weights * (logits == 0))
            if token_id:
                token_ids.append(token_id)
                grammar.append(token_id)
            if not token_id or grammar.is_complete:
                return str(self._tokenizer.decode(token_ids))
        return None


def damaged(source: str, generator: random.Random) -> str:
    """With a few pieces dropped, repeated or put in."""
    for _ in range(generator.randint(1, 3)):
        start = generator.randint(0, len(source))
        end = start + generator.randint(0, 6)
        noise = generator.choice([*'()[]{}|*+?\\"/^$.,:-<>!~&%#\n\x00é\ud83d', "99999999999", "{0}", "1e999"])
        piece = generator.choice(["", noise, noise, source[start:end] * generator.choice([2, 2, 300])])
        source = source[:start] + piece + source[end:]
    return source
