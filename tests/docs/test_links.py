import re

import pytest

from tests.docs.pages import FENCE, PAGES, ROOT


def prose_of(path):
    return FENCE.sub("", path.read_text())


def links_of(page):
    found = re.findall(r"\]\(((?!https?:)[^)#\s]*)#?([^)\s]*)\)", prose_of(ROOT / page))
    return [(((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor) for file, anchor in found]


def anchors_of(path):
    headings = re.findall(r"^#+ (.+)$", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    broken = [
        (path, part) for path, part in links_of(page) if not path.exists() or (part and part not in anchors_of(path))
    ]
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_every_source_file_that_is_named_exists(page):
    sources = [
        str(path) for top in ("src", "tests", "benchmarks", "deploy", "examples") for path in (ROOT / top).rglob("*")
    ]
    named = re.findall(r"`([\w/]+\.(?:py|c|h|sql|proto))`", prose_of(ROOT / page))
    assert not [name for name in named if not any(source.endswith(f"/{name}") for source in sources)]


def test_the_readme_leads_to_every_page():
    assert {ROOT.resolve() / page for page in PAGES[1:]} <= {path for path, _ in links_of("README.md")}
