import re
from pathlib import Path

import pytest

from docs import make_models
from docs.make_flags import PAGE, page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


def test_the_flag_reference_is_current():
    assert PAGE.read_text() == page(), "run python docs/make_flags.py"


def test_the_table_of_models_is_current():
    assert make_models.PAGE.read_text() == make_models.page(), "run python -m docs.make_models"


@every_page
def test_links_lead_to_files(path):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [link for link in links if not (path.parent / link).exists()] == []


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_headings(path):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", path.read_text())
    assert [(name, anchor) for name, anchor in links if anchor not in anchors(path.parent / (name or path.name))] == []
