"""The manual's pages, and the code that they show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def read_page(page):
    return PAGES[page].read_text(encoding="utf-8")


def find_code_blocks(page):
    """Each fenced block, as its language and its code."""
    found = re.findall(r"(?ms)^( *)```(\w*)\n(.*?)^\1```", read_page(page))
    return [(language, re.sub(rf"(?m)^{indent}", "", code)) for indent, language, code in found]


def find_examples(page):
    """What a reader would run, in order: each line of the shell blocks, and each Python block."""
    for language, code in find_code_blocks(page):
        if language == "python":
            yield language, code
        elif language == "sh":
            commands = map(str.strip, code.replace("\\\n", " ").splitlines())
            yield from ((language, line) for line in commands if line and not line.startswith("#"))
