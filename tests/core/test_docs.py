"""The page on configuration is true."""

import re
import subprocess
import sys
from pathlib import Path

from openllm_core import CONFIG_MAPPING
from openllm_core.family import Family
from openllm_core.settings import fields_of

PAGE = (Path(__file__).parents[2] / "docs/reference/configuration.md").read_text()


def test_its_tables():
    rows = [f"| `{name}` | `{config.family.default_id}` |" for name, config in CONFIG_MAPPING.items()]
    rows += [f"| `{name}` | {field.description} |" for name, field in fields_of(Family).items()]
    assert [row for row in rows if row not in PAGE] == []


def test_its_examples():
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    subprocess.run([sys.executable, "-c", "\n".join(examples)], check=True)
