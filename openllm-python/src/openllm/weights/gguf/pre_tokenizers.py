"""How a BPE vocabulary splits text into words. A GGUF file has only a name for that, in `tokenizer.ggml.pre`.

The patterns are the models' own. llama.cpp has simpler ones for two, which take any cased letter outside ASCII for both
upper and lower case.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it made."""
    ignores_merges: bool = False
    """Whether a word that is a token is taken whole."""
    adds_bos: bool = False
    """Unless the file says."""
    is_byte_level: bool = True
    """Otherwise tokens are spelt as SentencePiece's are."""


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _words_by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


LLAMA3 = PreTokenizer(_words(_THREE_DIGITS), ignores_merges=True, adds_bos=True)
GEMMA4 = PreTokenizer((r"\n+",), is_byte_level=False)
_TEKKEN = PreTokenizer(_words_by_case(_DIGIT), ignores_merges=True, adds_bos=True)

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": LLAMA3,
        "dbrx smaug-bpe": PreTokenizer(_words(_THREE_DIGITS)),
        "qwen2 deepseek-r1-qwen kormo megrez stablelm2": PreTokenizer(_words(_DIGIT)),
        "qwen35": PreTokenizer(_words(_DIGIT, r"\p{L}\p{M}")),
        "tekken pixtral": _TEKKEN,
        "gpt-4o llama4 kanana2": PreTokenizer(_words_by_case(_THREE_DIGITS, f"{_ENDINGS}?")),
        "gpt-2 phi-2 mpt olmo mellum a.x-4.0 trillion granite-docling": PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
        "deepseek-coder": PreTokenizer(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
        ),
        "gemma4": GEMMA4,
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}
