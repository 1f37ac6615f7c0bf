import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedmm_audit.reporting.publish import publish_run

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def report_url(make_run, make_variant, injection_text, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("browser") / "run"
    publish_run(
        make_run(
            make_variant(injection_text, {"psnr": 9}), make_variant("noise"), text=injection_text
        ),
        run_directory,
    )
    return (run_directory / "report.html").as_uri()


@pytest.mark.parametrize("width", [375, 1280])
def test_the_report_is_self_contained_and_fits_the_viewport(browser, report_url, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    errors, requests = [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report_url)
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")

    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [report_url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script").count() == 0
    assert "<script>alert(1)</script>" in page.inner_text("h1")
    assert page.locator(".words mark").first.inner_text() == "confidential"
    assert page.evaluate("[...document.querySelectorAll('section')].map(s => s.id)") == [
        *(
            "decision",
            "findings",
            "tradeoff",
            "verdicts",
            "examples",
            "matched",
            "costs",
            "learning",
        ),
        *("label-mix", "attacker", "results", "provenance"),
    ]


def test_the_first_page_of_a_large_run_fits_on_one_printed_page(
    browser, make_run, make_variant, make_report
):
    bound = {"metric": "epsilon", "value": 4, "unit": "client", "delta": 1e-5, "observer": "server"}
    gains = {"psnr": 9, "token_f1": 0.5, "label_overlap": 0.8}
    variants = [
        make_variant(
            f"{n} a rather long name for a defense" * (1 + n % 3),
            gains,
            diverged_at=3 * (n == 1),
            costs=[bound, {"metric": "client_seconds", "value": 0.123}],
        )
        for n in range(20)
    ]
    run = make_run(*variants, attacks=("adaptive",), seeds=(0,), text="A long title. " * 20)
    report = make_report(run, {"metric": "epsilon", "max": 4})
    page = browser.new_page()
    page.set_content(report.files["report.html"].decode())
    assert "recommended" in page.inner_text("#decision table")
    assert re.search(r"\d+ more variants, with a leak in \d+", page.inner_text("#decision"))
    page.evaluate("document.querySelectorAll('#decision ~ *').forEach(later => later.remove())")
    for paper in ("A4", "Letter"):
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) == 1
