"""The settings in docs/serve.md, so that the checks run what users paste."""

import re
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "serve.md"


def recipe(heading: str) -> str:
    """The first block of code under a heading."""
    blocks = re.findall(rf"^#+ {re.escape(heading)}\n.*?^```\w*\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    return str(blocks[0])
