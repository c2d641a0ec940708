import http.client
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.processes import COMMAND, environment, trainvitals

NORM = "#sheet-training .card:nth-child(3) .chart"
LAYERS = "#sheet-gradients .chart >> nth=0"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Fails the test on a console error, a dialog, or a request that leaves the page's own origin."""
    page, faults = browser.new_page(viewport={"width": 1300, "height": 900}), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))

    def visit(url):
        page.on("request", lambda it: it.url.startswith((url, "data:", "blob:")) or faults.append(it.url))
        page.goto(url)
        return page

    yield visit
    page.close()
    assert faults == []


@pytest.fixture
def served(spiky):
    command = [*COMMAND, "view", spiky.parent, "--port", "0"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.terminate()


def drawn(page, selector, expression):
    chart = page.locator(selector)
    chart.scroll_into_view_if_needed()
    until = "async (it) => { while (!it._fullLayout || it.isStale) await new Promise(requestAnimationFrame) }"
    chart.evaluate(until)
    return chart.evaluate(f"(it) => {expression}")


def report(tmp_path, *sources):
    trainvitals("report", *sources, "-o", tmp_path / "report.html")
    return (tmp_path / "report.html").as_uri()


@pytest.mark.wide
def test_zoom_is_linked_and_leads_down_to_one_tensor(visit, spiky, tmp_path, hostile):
    page = visit(report(tmp_path, spiky))
    assert page.locator("main section").first.get_attribute("class") == "card verdict critical"
    assert drawn(page, NORM, "[it.data[0].y.length <= 2000, Math.max(...it.data[0].y)]") == [True, 77]

    box = page.locator(f"{NORM} .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 50, steps=4)
    page.mouse.up()
    first, last = drawn(page, LAYERS, "it.layout.xaxis.range")
    assert (first, last) == (pytest.approx(3010, abs=30), pytest.approx(3520, abs=30))
    assert drawn(page, NORM, "it.data[0].x.length") == pytest.approx(last - first, abs=3)

    drawn(page, LAYERS, "0")
    peak = "[it._fullLayout.xaxis.d2p(3210), it._fullLayout.yaxis.d2p(55)]"
    (x, y), box = drawn(page, LAYERS, peak), page.locator(f"{LAYERS} >> .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + x, box["y"] + y + 1)
    page.locator(".hovertext").wait_for()
    assert hostile[:40] in page.locator(".hovertext").text_content()
    page.mouse.down()
    page.mouse.up()
    page.locator("#tensor-title", has_text="2 tensors").wait_for()
    page.locator("#matches button", has_text=".weight").click()
    shown = "it.data.map(({ x, y }) => [x[y.indexOf(55)], Math.min(...y)])"
    assert drawn(page, "#tensor-chart", shown) == [[3210, 0.5]]
    assert page.locator("img, #summary p b").count() == 0

    page.click("text=Zoom to it")
    assert drawn(page, NORM, "it.layout.xaxis.range") == [3195, 3225]
    page.click("#reset")
    assert drawn(page, NORM, "it.layout.xaxis.range[1]") >= 5000


@pytest.mark.wide
def test_every_chart_of_a_real_run_draws_and_runs_overlay(visit, looping, spiky, tmp_path):
    page = visit(report(tmp_path, looping, spiky))
    assert drawn(page, NORM, "it.data.map(({ x }) => x.at(-1) > 4000)") == [False, False, True]
    charts = page.locator(".chart").count()
    assert charts > 60
    assert all(drawn(page, f".chart >> nth={at}", "it.data.length") for at in range(charts))
    page.select_option("#run", "1")
    assert page.locator("#sheet-experts").count() == 0


@pytest.mark.wide
def test_a_served_page_follows_the_run(visit, served, spiky, append):
    page = visit(served)
    page.click("table a")
    drawn(page, NORM, "0")
    append(spiky, steps=[{"step": 5001, "loss": 2, "grad_norm": 99}])
    page.locator("#state", has_text="Live, at step 5001").wait_for()
    assert drawn(page, NORM, "Math.max(...it.data[0].y)") == 99
    assert "to 5001" in page.locator("h1").text_content()
    page.click("text=Zoom to it")
    page.click("#detail")
    page.locator("h1", has_text="steps 3195 to 3225").wait_for()


def test_view_serves_only_this_machine_and_only_its_archive(served, spiky, append):
    outside = append(spiky.parents[1] / "secret", steps=[{"step": 1}])
    (spiky.parent / "link").symlink_to(outside)
    address = urlsplit(served)

    def status(path, host=address.netloc):
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", path, headers={"Host": host})
        return connection.getresponse().status

    assert address.hostname == "127.0.0.1"
    assert [status("/"), status("/report?run=spiky", "localhost:1234")] == [200, 200]
    assert {status("/", host) for host in ("other.invalid", "localhost.other.invalid", "")} == {403}
    names = ("../secret", outside, "link", ".", "spiky/../../secret")
    assert {status(f"/{page}?run={name}") for name in names for page in ("report", "content")} == {404}
    assert [status("/../secret/run.json"), status("/spiky/run.json")] == [404, 404]
    assert status("/report?run=spiky&steps=x") == 422
