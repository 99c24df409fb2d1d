import csv
import io
import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.fail("the site's tests need Chromium: apt-get install chromium, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            args=["--disable-background-networking"],
        )


class Visitor:
    """One browser tab. Each method returns once the page has been drawn."""

    def __init__(self, page):
        self.page, self.find = page, page.locator

    def settle(self):
        self.page.wait_for_selector("main:not([aria-busy=true])")
        return self

    def go(self, folder, address="index.html"):
        self.page.goto(f"{folder if isinstance(folder, str) else folder.as_uri()}/{address}")
        return self.settle()

    def follow(self, link):
        with self.page.expect_navigation():
            link.click()
        return self.settle()

    def open(self, name):
        return self.follow(self.find("nav").get_by_text(name))

    def choose(self, **filters):
        for key, value in filters.items():
            self.find(f"[id='filter-{key}']").select_option(value)
            self.settle()
        return self

    def text(self, selector="main"):
        return self.find(selector).inner_text()

    def rows(self, table):
        return self.find(f"[id='table-{table}'] tbody tr:not(.head)").evaluate_all(
            "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
        )

    def csv(self, table):
        with self.page.expect_download() as download:
            self.find(f"[id='table-{table}']").get_by_text("Download CSV").click()
        return list(
            csv.DictReader(io.StringIO(Path(download.value.path()).read_text("utf-8-sig"), newline=""))
        )

    def traces(self, chart, kind="line", within="main"):
        """What Plotly has drawn, by name. Each trace has as many marks on the screen as it has values."""
        area = self.find(f"{within} [data-chart={chart}]")
        every = area.evaluate("area => area.data")
        marked = [trace for trace in every if "markers" in trace["mode"]]
        assert area.locator(".scatterlayer .point").count() == sum(
            y is not None for t in marked for y in t["y"]
        )
        return {trace["name"]: trace for trace in every if trace["meta"] == kind}

    def click_mark(self, mark):
        """With the mouse: Plotly lays a sheet over its marks, and finds the nearest itself."""
        mark.scroll_into_view_if_needed()
        box = mark.bounding_box()
        self.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        self.page.wait_for_selector(".hovertext")
        self.page.mouse.down()
        self.page.mouse.up()

    def dialog(self):
        self.page.wait_for_selector("dialog[open] dl")
        return self.text("dialog")


@pytest.fixture
def visit(browser):
    """Makes a visitor who is offline. A console message, or a request beyond the site, fails the test."""
    contexts, faults = [], []

    def make(origin="file://", **options):
        contexts.append(context := browser.new_context(offline=origin == "file://", **options))
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: [faults.append(f"alert: {dialog.message}"), dialog.dismiss()])
        page.on("request", lambda asked: asked.url.startswith((origin, "blob:")) or faults.append(asked.url))
        return Visitor(page)

    yield make
    for context in contexts:
        context.close()
    assert faults == []
