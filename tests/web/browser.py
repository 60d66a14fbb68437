"""Debian's Chromium under Playwright."""

from contextlib import contextmanager

from tests.support.needs import lacking, program

_NO_TRAFFIC_OF_ITS_OWN = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--disable-gpu", "--no-first-run", "--no-proxy-server"),
)


@contextmanager
def chromium():
    executable = program("chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("playwright is not installed: it is in the components extra")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=_NO_TRAFFIC_OF_ITS_OWN
        )
        try:
            yield browser
        finally:
            browser.close()
