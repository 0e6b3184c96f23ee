"""Fixtures and probes for the tests of the viewer: a report on the disk, or a real server on the loopback address."""

import contextlib
import re
import shutil
import threading
from urllib.parse import parse_qsl

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import rollbook
from browser import IS_FIREFOX, launched
from rollbook import analysis
from rollbook.analysis.web.server.app import Server
from support import Counter

PIXEL = "canvas => [...canvas.getContext('2d').getImageData(2, 2, 1, 1).data].slice(0, 3)"
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def serving(path, limits=None, write=False):
    """Yields the address, with its token, of a viewer that runs on a thread."""
    with rollbook.open(path, read_only=True) as db:
        server = Server(db._catalog, "127.0.0.1", 0, limits=limits, write=write)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server.address
        finally:
            server.stop()
            thread.join()


def signed_in(address):
    """A client that has the server's cookie."""
    client = httpx.Client(base_url=address.partition("?")[0], trust_env=False, timeout=120)
    assert client.get(address).status_code == 200
    return client


@pytest.fixture(scope="module")
def browser():
    with launched() as running:
        yield running


@contextlib.contextmanager
def watched_page(browser, allowed):
    """A page on which any script error, or request for a URL that is not `allowed`, fails the test."""
    page, problems = browser.new_page(viewport={"width": 1300, "height": 1100}, has_touch=not IS_FIREFOX), []

    def check(message):
        if message.type == "error" and not re.search("responded with a status of 4|net::ERR_FAILED", message.text):
            problems.append(message.text)

    page.on("console", check)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(allowed) or problems.append(request.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def visit(browser, db, tmp_path):
    """Writes the report, moves it, and opens it."""
    folder = tmp_path / "sent é #1"

    def opened(address="", **options):
        shutil.move(analysis.report(db, tmp_path / "report", **options).parent, folder)
        page.goto(f"{(folder / 'index.html').as_uri()}#{address}")
        return page

    with watched_page(browser, folder.as_uri()) as page:
        yield opened


@pytest.fixture
def visit_live(browser, db, tmp_path, monkeypatch):
    """Starts a server, and opens it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))  # For the processes of queries.
    with contextlib.ExitStack() as stack:

        def opened(address="", write=False):
            start = stack.enter_context(serving(db.path, write=write))
            origin = start.partition("?")[0]
            page = stack.enter_context(watched_page(browser, (origin, f"blob:{origin}")))
            page.goto(f"{start}#{address}")
            return page

        yield opened


@pytest.fixture(params=["visit", "visit_live"])
def either(request):
    return request.getfixturevalue(request.param)


class Painter(Counter):
    """The colour of a frame encodes its step and its seed."""

    def render(self):
        return np.full((48, 64, 3), (self.t % 256, self.t // 256, self.last_seed), np.uint8)


def probs_at(step):
    """For one step, or for an array of them."""
    return np.float32(np.stack(np.broadcast_arrays(1, step, 7), -1)) / np.float32(np.expand_dims(step + 8, -1))


def record(db, name="paint", **options):
    def policy(observation):
        return rollbook.Decision(int(observation[0]) % 3, probs=probs_at(observation[0]), value=observation[0] / 3)

    options = {"episodes": 2, "seed": 0, "frames": True, "labels": {"probs": ["left", "stay", "right"]}} | options
    return db.record(lambda: Painter(lambda seed: 2500 if seed == 0 else 40), policy, name=name, **options)


def write_returns(db, name, returns, tags=None, success=None):
    """A run of one-step episodes, whose seeds are their numbers. A return of None gives no rewards."""
    with db.writer(name, tags=tags) as writer:
        for seed, total in enumerate(returns):
            info = {} if success is None else {"info": [{"success": success[seed]}]}
            reward = None if total is None else [total]
            writer.add_episode([0, 1], [0], reward, terminated=True, truncated=False, seed=seed, **info)
    return writer.run


def go(page, address):
    page.evaluate("address => { location.hash = address }", address)


def enter(page, selector, text):
    """Types over a box's text. In Firefox, `fill` adds to a number."""
    page.press(selector, "Control+a")
    page.keyboard.type(str(text))
    page.keyboard.press("Enter")


def double_click(page, selector):
    """In Firefox, `dblclick` makes two single clicks."""
    page.click(selector)
    page.dispatch_event(selector, "click", {"detail": 2})


def settle(page):
    """Waits until the page is that of the address, and the browser's address is up to date."""
    page.wait_for_function("() => !rendering && !player.updating && !byId('sql').ariaBusy && !writeAddress()")


def catch_up(page):
    """Does at once what the page does every two seconds."""
    settle(page)
    page.evaluate("followChanges()")
    settle(page)


def fields(page):
    return dict(parse_qsl(page.evaluate("location.hash")[1:]))


def expect_step(page, step):
    expect(page.locator("body[aria-busy]")).to_have_count(0)
    expect(page.locator("#player")).to_have_attribute("data-step", str(step))


def colours(page):
    return [canvas.evaluate(PIXEL) for canvas in page.locator(".view canvas").all()]


def readout(page, column, pane=0):
    values = page.locator(".pane").nth(pane).locator(f'[data-column="{column}"] dd')
    expect(values.first).to_be_visible()
    return values.all_inner_texts()


def listed(page, column=2):
    """The cells of a column of the table of episodes, by default their numbers."""
    return page.locator(f".episodes td:nth-child({column})")


def _of_plot(page, column, function):
    settle(page)
    page.locator(f'[data-column="{column}"] .uplot').wait_for(state="attached")
    chart = "player.panes[0].track.charts.find(chart => chart.name === name)"
    return page.evaluate(f"name => ({function})({chart})", column)


def plotted(page, column):
    """For each line of a chart, the values that its points stand for on its axis."""
    line = "line => line.map(y => y === null ? y : low + y * (high - low))"
    function = f"chart => (([low, high]) => chart.plot.data.slice(1).map({line}))(paddedRange(chart.figure.range))"
    return _of_plot(page, column, function)


def axis_labels(page, column):
    return _of_plot(page, column, "chart => chart.plot.axes[1]._values")
