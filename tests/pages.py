"""The examples in the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def examples(page):
    return re.findall(r"```py(?:thon)?\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
