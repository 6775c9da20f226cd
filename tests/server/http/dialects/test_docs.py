import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[4] / "docs/reference/dialects.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("package", ["openai", "anthropic"])
def test_the_example_prints_a_reply(server, capsys, package):
    (example,) = [source for source in EXAMPLES if f"from {package} import" in source]
    names = {}
    exec(example.replace("http://127.0.0.1:3000", server.address), names)
    names["client"].close()
    assert capsys.readouterr().out
