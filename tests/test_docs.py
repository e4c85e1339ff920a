import re
from pathlib import Path

import pytest

from docs.make_flags import PAGE, page

ROOT = Path(__file__).parent.parent


def test_the_flag_reference_is_current():
    assert PAGE.read_text() == page(), "run python docs/make_flags.py"


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_lead_to_files(path):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [link for link in links if not (path.parent / link).exists()] == []
