import json

import pytest

from openllm.server.http.body import parse_json
from tests.support.wire import refusal


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (rb'"\ud83d"', "half an emoji"),
        (rb'"\ud83d and on"', "half an emoji"),
        (rb'"\ud83d\u0041"', "half an emoji"),
        (b'{"a":\n "\\ude00"}', "half an emoji, at line 2"),
        (rb'"\uZZZZ"', "invalid escape"),
        (rb'"C:\Users"', "invalid escape"),
        ('"café"'.encode("latin-1"), "not UTF-8"),
        ('"😀"'.encode()[:3] + b'"', "between whole characters"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b"[" * 300 + b"]" * 300, "200 levels"),
        (b'{"a":\n NaN}', "finite number"),
        (b"[-Infinity]", "finite number"),
        (b"1" * 5000, "too many digits"),
        (b'{"a": "b', "ends before"),
        (b'{"a": 1,}', "trailing comma at line 1 column 9"),
        (b'"a\nb"', "control character"),
        (b"prompt=NaN", "is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_error_is_told_by_its_own_cause(text, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        parse_json(text)
    assert ("levels" in str(raised.value)) == ("levels" in cause)


@pytest.mark.parametrize("padding", [0, 2**17])
def test_half_an_emoji_in_a_message(server, padding):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi \ud83d"}]}) + " " * padding
    error = refusal(server.http.post("/v1/chat/completions", content=body))
    assert error.code == "invalid_json"
    assert "half an emoji" in error.message and "between whole characters" in error.message
