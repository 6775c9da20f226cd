"""From a GGUF file's vocabulary to a library's tokenizer: `tokenizers` where it has merges, else `sentencepiece`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers

from openllm.weights.gguf.pre_tokenizers import PreTokenizer
from openllm.weights.gguf.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, GgufVocabulary

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_LONGEST_PIECE = 1024
"""sentencepiece refuses a whole vocabulary for one very long piece."""


class BpeEncoder:
    def __init__(self, vocabulary: GgufVocabulary, added: Mapping[str, int], splitting: PreTokenizer) -> None:
        options = {"ignore_merges": splitting.ignores_merges, "byte_fallback": not splitting.is_byte_level}
        self._tokenizer = tokenizer = tokenizers.Tokenizer(_bpe(vocabulary.tokens.ids, vocabulary.merges(), options))
        steps: list[Any] = [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in splitting.patterns]
        if splitting.is_byte_level:
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
            tokenizer.decoder = decoders.ByteLevel()
        else:
            _mark_spaces(tokenizer)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        _add_tokens(tokenizer, vocabulary, added)

    def encode(self, text: str) -> list[int]:
        # The batch form is the one that releases the GIL and skips the offsets.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def for_constraints(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._tokenizer.to_str())


class SentencePieceEncoder:
    """Of two pairs with the same score it merges the left one, which no list of merges can say."""

    def __init__(self, vocabulary: GgufVocabulary, added: Mapping[str, int]) -> None:
        self._texts, self._types, *_ = vocabulary.tokens
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=_sentencepiece_model(vocabulary))
        self._lead = " " if vocabulary.adds_space else ""
        self._unknown_id = vocabulary.named_ids.get("unk_token", 0)
        # Only to find the added tokens. It calls each text between them 0, and numbers them from 1.
        self._splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        _add_tokens(self._splitter, vocabulary, added)
        self._added_ids = dict(enumerate(added.values(), 1))

    def encode(self, text: str) -> list[int]:
        (split,) = self._splitter.encode_batch([text], add_special_tokens=False)
        spans = (span for number, span in zip(split.ids, split.offsets, strict=True) if not number)
        texts = [self._lead + text[start:end] for start, end in spans]
        between = iter(self._processor.encode(texts, num_threads=1) if texts else ())
        token_ids: list[int] = []
        for number in split.ids:
            token_ids += [self._added_ids[number]] if number else next(between)
        return [self._unknown_id if id_ == len(self._texts) else id_ for id_ in token_ids]

    def for_constraints(self) -> tokenizers.Tokenizer:
        """With merges in the order of the scores. For a constraint, a rare other spelling does no harm."""
        ids = {text: id_ for id_, text in enumerate(self._texts)}
        normal = (id_ for id_, kind in enumerate(self._types) if kind == NORMAL)
        ranked = (self._texts[id_] for id_ in sorted(normal, key=self._processor.get_score, reverse=True))
        merges = [
            (text[:cut], text[cut:])
            for text in ranked
            for cut in range(min(len(text), _LONGEST_PIECE) - 1, 0, -1)
            if text[:cut] in ids and text[cut:] in ids
        ]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
        _mark_spaces(tokenizer)
        own = (text for text, kind in zip(self._texts, self._types, strict=True) if kind == USER_DEFINED)
        tokenizer.add_tokens(
            [tokenizers.AddedToken(text, normalized=False) for text in own if text and "▁" not in text]
        )
        return tokenizer


def _bpe(ids: Mapping[str, int], merges: list[str], options: Mapping[str, Any]) -> Any:
    """A merge of what is no token is left out. To look for one takes as long as all the rest, so that comes second."""
    pairs: list[Any] = [tuple(merge.split(" ", 1)) for merge in merges]
    if _most_bytes(merges) <= _most_bytes(ids) + 1:  # At a longer one, the library panics.
        with contextlib.suppress(Exception):  # It raises nothing narrower.
            return tokenizers.models.BPE(dict(ids), pairs, **options)
    pairs = [pair for pair in pairs if len(pair) == 2 and all(text in ids for text in (*pair, "".join(pair)))]
    return tokenizers.models.BPE(dict(ids), pairs, **options)


def _most_bytes(texts: Iterable[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _sentencepiece_model(vocabulary: GgufVocabulary) -> bytes:
    """Ids stay. What no text merges into is a nameless control token, and one more token is the unknown one."""
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]  # protobuf makes the class at import.
    texts, types, ids, _ = vocabulary.tokens
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = has_bytes = ids.keys() >= _BYTE_TOKENS
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    add = model.pieces.add
    for id_, (text, kind, score) in enumerate(zip(texts, types, vocabulary.scores(), strict=True)):
        if has_bytes and text in _BYTE_TOKENS:
            add(piece=text, type=BYTE)
        elif kind in (NORMAL, USER_DEFINED) and 0 < len(text) < _LONGEST_PIECE and not ("\0" in text or " " in text):
            add(piece=text, score=score)
        else:
            add(piece=f" {id_}", type=CONTROL)
    add(piece=" unknown", type=UNKNOWN)
    return bytes(model.SerializeToString())


def _mark_spaces(tokenizer: tokenizers.Tokenizer) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


def _add_tokens(tokenizer: tokenizers.Tokenizer, vocabulary: GgufVocabulary, added: Iterable[str]) -> None:
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, normalized=False, rstrip=vocabulary.strips_after(text)) for text in added]
    )
