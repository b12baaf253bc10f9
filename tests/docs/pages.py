"""The manual's pages, and the examples on them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    language: str
    code: str
    runs: bool  # false after a comment `<!-- not run: WHY -->`


def examples_of(page):
    found = FENCE.findall((ROOT / page).read_text())
    return [Example(language, code, not why) for why, language, code in found if language in ("sh", "python", "toml")]
