"""A headless Chromium."""

import re
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from helpers.support import TIMEOUT_S, find_executable

FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_executable("chromium"), args=FLAGS)


@contextmanager
def open_page(browser, allowed_pattern, **options):
    """Fail on a console message, a script error or a request that `allowed_pattern` lacks."""
    page, incidents = browser.new_page(**options), []
    page.set_default_timeout(1000 * TIMEOUT_S)
    for event_name in "console", "pageerror":
        page.on(event_name, lambda incident: incidents.append(str(incident)))
    page.on("request", lambda request: incidents.append(request.url))
    page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.accept()))
    yield page
    page.close()
    assert [text for text in incidents if not re.match(allowed_pattern, text)] == []
