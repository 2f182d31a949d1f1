"""An operator's way through the console, in a real browser and on a real server."""

import http.server
import shutil
import threading

import pytest
from playwright.sync_api import expect
from support import eventually, write
from support.cluster import PUPPET

pytestmark = pytest.mark.ray

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def url(cluster):
    """Of a server whose model `shown` has a canary, and has had errors and a slow request."""
    source = shutil.copytree(PUPPET, cluster.folder / "allowed/shown")
    assert cluster.rehost("deploy", "shown", source).returncode == 0
    for order in [{}] * 20 + [{"sleep": 1.1}]:
        cluster.invoke("shown", order)
    write(source, {"new": ""})
    assert cluster.rehost("deploy", "shown", source, "--canary", 50).returncode == 0
    yield f"http://127.0.0.1:{cluster.port}"
    cluster.rehost("remove", "shown")


def revisions(cluster):
    record = cluster.get("/control/names/shown").json
    return record["serving"], record["canary"]


def test_an_error_is_found_from_the_overview_and_text_stays_text(cluster, url, page):
    ids = {"X-Request-Id": "paged-1", "X-Amzn-SageMaker-Inference-Id": MARKUP}
    cluster.invoke("shown", {"raise": "<b>x</b>"}, ids)
    cluster.post("/v1/embeddings", {"model": MARKUP})
    page.goto(f"{url}/ui")
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name="shown, model"))
    expect(row).to_contain_text("Errors began at")
    expect(row.locator(".spark svg").first).to_be_visible()
    expect(page.get_by_role("region", name="Unknown names")).to_contain_text(MARKUP)
    row.get_by_role("link").click()
    latency = page.get_by_role("img", name="Latency, ms")
    expect(latency).to_contain_text("p99")
    expect(latency).to_contain_text("rev 2")
    expect(page.get_by_role("img", name="Memory, MB")).to_contain_text("Memory")

    page.get_by_role("link", name="Errors and slow requests").click()
    expect(page.locator("summary", has_text="of it in model")).to_be_visible()
    page.locator("summary", has_text="RuntimeError: <b>x</b>").click()
    opened = page.locator("details[open]")
    expect(opened).to_contain_text(MARKUP)
    expect(opened.locator("pre")).to_contain_text("in transform_fn")
    assert page.locator("main img, main b").count() == 0
    opened.get_by_role("link", name="paged-1").click()
    log = page.get_by_role("log")
    expect(log).to_contain_text('"requestId": "paged-1"')
    expect(log).not_to_contain_text("Ready after")
    page.get_by_role("searchbox").fill("")
    page.keyboard.press("Enter")
    expect(log).to_contain_text("Ready after")
    page.get_by_role("link", name="Details").click()
    expect(page.locator(".facts").first).to_contain_text("sagemaker")


def test_a_trial_request_shows_its_reply_as_text(url, page):
    page.goto(f"{url}/ui/#/model/shown/trial")
    page.get_by_label("Content type").fill("text/html")
    page.get_by_label("Body").fill(MARKUP)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("pre")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0


def test_every_page_fits_a_narrow_window(url, page):
    page.set_viewport_size({"width": 360, "height": 700})
    tabs = ["graphs", "requests", "logs", "releases", "details", "trial"]
    for place in ["", *(f"model/shown/{tab}" for tab in tabs)]:
        page.goto(f"{url}/ui/#/{place}")
        expect(page.locator(".card").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, place


def test_another_site_cannot_make_the_browser_act(cluster, url, browser):
    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    own = f"http://rebound.test:{cluster.port}"
    for site, target in [
        (f"http://other.test:{server.server_port}", url),
        (f"http://127.0.0.1:{server.server_port}", url),
        (f"{own}/ping", own),
    ]:
        page = browser.new_page()
        page.goto(site)
        for method, path in [
            ("POST", "/control/names/shown/promote"),
            ("POST", f"/models?model_name=planted&url={cluster.folder}/allowed/shown"),
            ("POST", "/models/shown/invoke"),
            ("GET", "/control/names/shown/logs"),
        ]:
            with page.expect_response(f"{target}/**") as sent:
                page.evaluate(
                    "([url, method]) => { fetch(url, {method, mode: 'no-cors'}).catch(() => {}) }",
                    [target + path, method],
                )
            assert sent.value.status == 403, (site, path)
        page.close()
    server.shutdown()
    assert revisions(cluster) == (1, 2)


def test_promote_and_roll_back_ask_first_and_work_by_keyboard(cluster, url, page):
    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"The keyboard does not reach {name}.")

    page.goto(f"{url}/ui/#/model/shown/releases")
    sides = page.get_by_role("region", name="Revisions side by side")
    expect(sides).to_contain_text("Revision 2, canary")
    tab_to("Promote")
    expect(page.get_by_role("dialog")).to_contain_text("Revision 2 replaces revision 1")
    page.keyboard.press("Enter")  # The focus is on the safe choice.
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert revisions(cluster) == (1, 2)
    page.keyboard.press("Enter")
    tab_to("Promote")
    eventually(lambda: revisions(cluster) == (2, None), 120)

    page.get_by_role("button", name="Roll back to 1").click()
    page.get_by_role("dialog").get_by_role("button", name="Roll back to 1").click()
    eventually(lambda: revisions(cluster) == (3, None), 120)
    # The first revision's figures have outlived its replica.
    figures = cluster.get("/control/names/shown/figures").json
    (first,) = [each for each in figures["revisions"] if each["number"] == 1]
    assert first["summary"]["statuses"]["200"] >= 21
