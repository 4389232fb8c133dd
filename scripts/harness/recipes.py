"""The settings in docs/serve.md, so that the checks run what users paste."""

import re

from scripts.harness.runs import ROOT

PAGE = ROOT / "docs" / "serve.md"


def recipes(heading: str) -> list[str]:
    """The blocks of code between a heading and the next."""
    after = re.split(rf"^##+ {re.escape(heading)}\n", PAGE.read_text(), flags=re.MULTILINE)[1]
    section = re.split(r"^##+ ", after, flags=re.MULTILINE)[0]
    return re.findall(r"^```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def recipe(heading: str) -> str:
    """The first of them."""
    return recipes(heading)[0]
