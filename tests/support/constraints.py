"""Drive a compiled constraint with no model."""

import asyncio
import json

import numpy as np
import tokenizers

from openllm.engine.constraints.grammar import GrammarCompiler
from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError

AMBIGUOUS = Constraint("grammar", "start: s\ns: s s s s | s s | /[a-z ]/")
"""Its masks get slower with every token, until it meets a limit."""


def schema(value):
    return Constraint("json_schema", json.dumps(value))


def regex(source):
    return Constraint("regex", source)


def grammar(source):
    return Constraint("grammar", source)


def chained_rules(length, start="start", sign=":"):
    chain = "".join(f"a{number} {sign} a{number + 1}\n" for number in range(length))
    return grammar(f'{start} {sign} a0\n{chain}a{length} {sign} "b"')


def chained_references(length):
    parts = {f"d{number}": {"type": "array", "items": {"$ref": f"#/$defs/d{number + 1}"}} for number in range(length)}
    return schema({"$ref": "#/$defs/d0", "$defs": parts | {f"d{length}": {"type": "integer"}}})


def wide_schema(width=8000):
    return schema({"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(width)}})


class Speller:
    """A real tokenizer and its compiler. The model may lack the tokenizer's last tokens."""

    def __init__(self, path, end, *, num_lacking=0, added=()):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        self.tokenizer.add_tokens(list(added))
        self.size = self.tokenizer.get_vocab_size() - num_lacking
        self.end_id = self.tokenizer.token_to_id(end)
        self.compiler = GrammarCompiler.from_json(self.tokenizer.to_str, self.size)

    def close(self):
        self.compiler.close()

    def compile(self, constraint, salt=b""):
        return asyncio.run(self.compiler.compile(constraint, salt))

    def allowed(self, state):
        logits = np.zeros(self.size, np.float32)
        state.mask(logits, [self.end_id])
        return np.flatnonzero(logits == 0)

    def write(self, constraint, seed=0, limit=200):
        """The text of a model that picks any allowed token."""
        state, random, token_ids = self.compile(constraint), np.random.default_rng(seed), []
        while not state.is_complete and len(token_ids) < limit:
            if (token_id := int(random.choice(self.allowed(state)))) == self.end_id:
                break
            token_ids.append(token_id)
            state.append(token_id)
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def accepted(self, constraint, texts):
        """Those of the texts that are whole outputs."""
        root = self.compile(constraint)
        return [text for text in texts if self._accepts(root.fork(), text)]

    def _accepts(self, state, text):
        try:
            for character in text:
                for token_id in self.tokenizer.encode(character, add_special_tokens=False).ids:
                    state.append(token_id)
            return state.may_end()
        except ValidationError:
            return False
