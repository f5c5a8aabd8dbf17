"""The manual's generated pages, and its links."""

import re

import pytest
from conftest import BINARY

from bench.client import ROOT
from bench.reference import pages


def test_the_generated_references_are_current():
    for path, page in pages(BINARY).items():
        assert path.read_text() == page, "run scripts/reference"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]
