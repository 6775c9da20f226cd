"""The expected sentences follow llama.cpp's parser, src/llama-grammar.cpp."""

import pytest

from openllm.engine.constraints.lark import to_lark
from openllm_core.exceptions import ValidationError
from tests.support.constraints import grammar

NESTED = ' | "(" root ")"\n'


@pytest.mark.parametrize(
    ("source", "sentences", "others"),
    [
        (r'root ::= "caf\u00e9de"', ["caféde"], ["caf\ue9de"]),
        (r'root ::= "\xe9\x41\U0001F41F0\[\]\-\"\\\t\r\n"', ['éA🐟0[]-"\\\t\r\n'], []),
        (r"root ::= [^\u0000-\u001f]+", ["a é"], ["a\n", ""]),
        (r"root ::= [a&&b~/[^-]+", ["a&b~/[^-"], ["c", "]"]),
        (r"root ::= [a\-c] [+--] [--/]", ["-,.", "c+/"], ["b,."]),
        ('root ::= . [] "\n"', ["\n\n", "🐟\n"], ["\n"]),
        (
            'root ::= start Start a-b a_b 1\nstart ::= "s"\nStart ::= "S"\na-b ::= "-"\na_b ::= "_"\n1 ::= "1"',
            ["sS-_1"],
            [],
        ),
        ('start ::= "a"\nroot ::= "b" start', ["ba"], ["a"]),
        ('\ufeff# start: no\r\nroot ::=\r\n "a" | # b\r\n ("c"\r\n | "d")\r\n', ["a", "c", "d"], ["b"]),
        ('root ::= "a"\nroot ::= "b" |', ["b", ""], ["a"]),
        (
            'root ::= "ab"{2} "c"{ 1 , 2 } "d"{1,} "e"{0} "f"+?',
            ["ababcd", "ababccddff"],
            ["abbcd", "ababcccd", "ababcde"],
        ),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        (f'root ::= word tail{NESTED}word ::= [a-z]+\ntail ::= "s" root?', ["(cats)", "ass(bs)"], ["(cat)"]),
        (f'root ::= "a" rest | "abc" rest{NESTED}rest ::= "bd" root?', ["(abd)", "abcbd"], ["abc"]),
        ('root ::= [a-z] ("," root)?', ["a", "a,b,c"], ["a,", ""]),
    ],
)
def test_sentences(speller, source, sentences, others):
    assert speller.accepted(grammar(source), sentences + others) == sentences


def test_tokens_by_name_and_by_id(speller):
    state = speller.compile(grammar("root ::= <|im_start|> <[504]> !<[77]>"))
    for token_id in (1, 504):
        assert list(speller.allowed(state)) == [token_id]
        state.append(token_id)
    assert set(range(speller.size)) - set(speller.allowed(state)) == {77, speller.end_id}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('item ::= "a"', "no rule named root"),
        ('root ::= "a"\nunused ::= absent', "no rule named absent"),
        ('root ::= "a"\n | "b"', "line 2 needs a rule's name"),
        (r'root ::= "\d"', "a known escape"),
        (r'root ::= "\u12"', "a known escape"),
        ('root ::= "a', "closing quote"),
        ('root ::= "a"{3,2}', "a count of 3 or more"),
        ("root ::= *", "the end of the rule"),
        ("root ::= [z-a]", "a character can match"),
        ("root ::= <nothing>", "not a token of this model"),
    ],
)
def test_errors_name_their_cause(speller, source, cause):
    with pytest.raises(ValidationError, match=cause):
        speller.compile(grammar(source))


def test_a_string_stays_one_lexeme_in_a_recursive_grammar():
    """Character by character, each mask would go through the parser for every token of the vocabulary."""
    source = r"""
        root   ::= "[" ws (value ("," ws value)*)? "]" ws
        value  ::= root | string | "null" ws
        string ::= "\"" [^"]* "\"" ws
        ws     ::= ([ \n] ws)?
    """
    [line] = [line for line in to_lark(grammar(source), int).splitlines() if "10ffff" in line]
    assert line.startswith("T")
    assert line.endswith("{0,}")
