"""The manual's own cells, so that tests run what readers copy."""

import re
from pathlib import Path


def cells_under(heading, page="migrating.md"):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    section = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)
