import runpy
from urllib.parse import unquote

import pytest

from manual_pages import PAGES, ROOT, anchors, local_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def exists(link):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in local_links(page) if not exists(link)] == []


def test_the_settings_reference_is_current(monkeypatch):
    monkeypatch.chdir(ROOT)
    script = runpy.run_path("scripts/write_settings.py")
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()
    is_current &= script["EVIDENCE_PAGE"].read_text("utf-8") == script["render_evidence_page"]()
    assert is_current, "Run python scripts/write_settings.py"
