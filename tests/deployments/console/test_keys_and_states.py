"""The console in a real browser, on the real ingress with keys and a simulated Serve."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from support.keyed import Keyed
from support.over_http import serving
from support.simulated_serve import World, entry

KEYS = {
    "reader": {"from_env": "READER", "may": ["read"], "names": ["churn*"]},
    "newcomer": {"from_env": "NEWCOMER", "may": ["read"], "names": ["none*"]},
}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    values = {"READER": "reader-é", "NEWCOMER": "newcomer-key", "REHOST_API_KEY": "sesame"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:

        def serve(**models):
            world = World(tmp_path)
            stack.callback(world.ledger.close)
            world.serve_deploy({}, **models)
            world.settle()
            return stack.enter_context(serving(lambda: Keyed(world, monkeypatch, keys=KEYS)))

        yield serve


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_a_key_is_asked_for_and_decides_what_is_shown(serve, page):
    url = serve(churn=entry("good-1"), fraud=entry("good-2"))
    page.goto(f"{url}/ui")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not one of this server's")
    sign_in(page, "newcomer-key")
    expect(page.locator("main")).to_contain_text("No model for the key newcomer")
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "reader-é")
    expect(page.get_by_role("link", name="churn, model")).to_be_visible()
    assert "fraud" not in page.content()
    page.goto(f"{url}/ui#/model/fraud/logs")
    expect(page.get_by_role("alert")).to_contain_text("no model named fraud that the key reader")
    page.goto(f"{url}/ui#/model/churn/trial")
    page.reload()
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    assert page.context.cookies() == []


def test_hundreds_of_models_are_paged_with_the_unhealthy_first(serve, page):
    url = serve(
        **{f"m{number:03}": entry(f"good-{number}") for number in range(200)}, z=entry("broken")
    )
    page.goto(f"{url}/ui")
    sign_in(page, "sesame")
    rows = page.locator(".names tbody tr")
    expect(rows).to_have_count(20)
    expect(rows.first).to_contain_text("failed")
    page.get_by_role("button", name="Next").click()
    expect(rows.first).to_contain_text("m019")
    page.get_by_label("Filter by name").fill("m19")
    expect(rows).to_have_count(10)


def test_an_outage_is_said_and_the_last_figures_stay(serve, page):
    page.goto(f"{serve(churn=entry('good-1'))}/key/sesame/ui/")
    expect(page.get_by_role("link", name="churn, model")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not answer. This is as of")
    page.get_by_role("link", name="churn, model").click()
    expect(page.locator("main")).to_contain_text("cannot read the server")
    page.context.set_offline(False)
    expect(page.locator("main")).to_contain_text("No figures yet")
