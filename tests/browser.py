"""A headless browser, kept off every network but the loopback address. ROLLBOOK_BROWSER=firefox chooses Firefox."""

import contextlib
import os

from support import program

IS_FIREFOX = os.environ.get("ROLLBOOK_BROWSER") == "firefox"
CHROMIUM_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.trr.mode": 5,
}


@contextlib.contextmanager
def launched():
    path = program(*(["firefox-esr", "firefox"] if IS_FIREFOX else ["chromium", "chromium-browser", "google-chrome"]))
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        if IS_FIREFOX:  # This channel speaks WebDriver BiDi, and so needs no patched build.
            engine, options = playwright.firefox, {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_OFFLINE}
        else:
            engine, options = playwright.chromium, {"args": CHROMIUM_OFFLINE}
        with engine.launch(executable_path=path, **options) as browser:
            yield browser
