"""Debian's Chromium, which reaches nothing but loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "Install Debian's chromium."
    # The second rule stands for a site that has pointed its name at this machine.
    flags = ["--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=[*flags, "--no-proxy-server"]
        )
        yield browser
        browser.close()


@contextmanager
def watched_page(browser):
    """Fails if a script throws, the policy blocks something, or another host is asked."""
    faults, context = [], browser.new_context(viewport={"width": 1280, "height": 900})
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
    yield page
    context.close()
    assert not faults
