"""Fill-in-the-middle: the prompt with which a code model writes what belongs between a prefix and a suffix."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import attrs

from openllm.text.templates import literal_text
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.exceptions import UnsupportedError, ValidationError

_REPOSITORY = "project"
_THIS_FILE = "file"
_TAG = re.compile(r"▁?[<\[](?!unused).+[>\]]")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|EOT|>", "▁<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<filename>")


@attrs.frozen
class Surroundings:
    """What a model is shown of a gap, beside the prompt that leads up to it."""

    suffix: str
    files: tuple[tuple[str, str], ...] = ()
    """The names and texts of other files."""

    @classmethod
    def read(cls, suffix: object, files: object) -> Self | None:
        if suffix is None and files is None:
            return None
        if not isinstance(suffix, str):
            raise ValidationError("suffix must be a string, which may be empty.", param="suffix")
        pairs = list(files.items()) if isinstance(files, Mapping) else () if files is None else files
        if not isinstance(pairs, list | tuple) or not all(map(_is_file, pairs)):
            raise ValidationError("other_files must give the name and the text of each file.", param="other_files")
        return cls(suffix, tuple((name, text) for name, text in pairs))

    @property
    def text(self) -> str:
        """All of it, for measuring."""
        return self.suffix + "".join(name + text for name, text in self.files)


def _is_file(pair: object) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(each, str) for each in pair)


class Convention(NamedTuple):
    """How a family spells its tokens."""

    prefix: str
    suffix: str
    middle: str | None
    """Without one, the suffix comes first, and the model goes on from the prefix."""
    repository: tuple[str, ...] = ()
    separator: tuple[str, ...] = ()
    """What stands before each file. As with `repository`, a vocabulary may have any one of these, or none."""


_CONVENTIONS = (
    # Qwen, CodeGemma and Granite 4
    Convention(
        "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", ("<|repo_name|>",), ("<|file_sep|>", "<|file_separator|>")
    ),
    # StarCoder and Granite 3
    Convention("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<repo_name>", "<reponame>"), ("<file_sep>",)),
    Convention("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    Convention("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    Convention("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Convention("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1 Coder
    Convention(
        "<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>", (), ("<|plamo:file_separator|>",)
    ),
    Convention("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    Convention("[PREFIX]", "[SUFFIX]", None),  # Codestral
)


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, convention: Convention) -> None:
        self.convention = convention
        self._tokenizer = tokenizer
        names = [*filter(None, convention[:3]), *convention.repository, *convention.separator, *_ENDS]
        self._ids = {name: id_ for name in names if (id_ := _id_of(tokenizer, name)) is not None}
        self._repository = [self._ids[name] for name in convention.repository if name in self._ids][:1]
        self._separator = [self._ids[name] for name in convention.separator if name in self._ids][:1]
        # Code Llama's are ordinary tokens, into which a text merges as into any other.
        self._markers = {*literal_text.control_tokens(tokenizer), *(name.removeprefix("▁") for name in self._ids)}
        bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
        self._start = whole[: whole.index(bare[0])]
        self.end_ids = tuple(self._ids.values())
        """With any of these a model has left the gap, for another file or another gap."""

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> Self | None:
        """None if the vocabulary has no such tokens."""
        conventions = list(_CONVENTIONS)
        if declared := _declared(tokenizer):
            conventions = [*(known for known in conventions if known[:2] == declared[:2]), declared]
        for convention in conventions:
            if all(_id_of(tokenizer, name) is not None for name in convention[:3] if name):
                return cls(tokenizer, convention)
        return None

    @classmethod
    def require(cls, tokenizer: Tokenizer) -> Self:
        if found := cls.find(tokenizer):
            return found
        message = "This model has no fill-in-the-middle tokens, so it takes no suffix: use a code model that has them."
        raise UnsupportedError(message, param="suffix")

    def encode(self, prefix: str, around: Surroundings) -> list[int]:
        """No text of the caller's becomes a control token."""
        token_ids, names = list(self._start), self.convention
        if around.files and self._separator:
            if self._repository:
                token_ids += self._repository + self._plain(f"{_REPOSITORY}\n")
            for name, text in (*around.files, (_THIS_FILE, "")):
                token_ids += self._separator + self._plain(f"{name}\n{text}")
        else:
            prefix = "".join(f"# {name}\n{text}\n" for name, text in around.files) + prefix
        # The prefix was trained as the start of a text, and the suffix as the rest of one.
        lead = " " if prefix and self._tokenizer.drops_first_space else ""
        before = [self._ids[names.prefix], *self._plain(lead + prefix)]
        after = [self._ids[names.suffix], *self._plain(around.suffix)]
        return token_ids + (after + before if names.middle is None else [*before, *after, self._ids[names.middle]])

    def _plain(self, text: str) -> list[int]:
        cut = literal_text.cut_markers(text, self._markers)
        if self._tokenizer.drops_first_space:
            cut.cuts = (0, *cut.cuts)  # Only what stands before the first cut gets a space in front.
        return literal_text.encode(self._tokenizer, cut, add_special_tokens=False)


def _declared(tokenizer: Tokenizer) -> Convention | None:
    """Converters have written Code Llama's and CodeGemma's ids into the files of models that lack those tokens."""
    names = {role: name for role, name in tokenizer.infill_tokens.items() if _TAG.fullmatch(name)}
    if not names.keys() >= {"prefix", "suffix", "middle"}:
        return None
    optional = ((names[role],) if role in names else () for role in ("repository", "separator"))
    return Convention(names["prefix"], names["suffix"], names["middle"], *optional)


def _id_of(tokenizer: Tokenizer, name: str) -> int | None:
    if name in tokenizer.added_tokens or not name.startswith("▁"):
        return tokenizer.added_tokens.get(name)
    token_id = tokenizer.token_id(name)  # Some tokenizers answer with their unknown token.
    return token_id if token_id is not None and tokenizer.token_bytes(token_id).strip() == name[1:].encode() else None
