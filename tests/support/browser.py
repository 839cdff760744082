"""Headless Chromium, and functions that read the rendered page."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.commands import run_checked
from tests.support.machine import require_program


@pytest.fixture(scope="module")
def browser():
    """Yield a Chromium instance shared by the module's tests."""
    path = require_program("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield chromium
        chromium.close()


@pytest.fixture
def view(browser, project):
    """Yield a function that opens `opstore view`. Console output or a request fails the test."""
    page, errors, path = browser.new_page(), [], project / "page.html"
    page.set_default_timeout(10_000)
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on(
        "request",
        lambda request: request.url.startswith(path.as_uri()) or errors.append(request.url),
    )

    def open_page(*arguments: object, fragment: str = ""):
        run_checked("opstore", "view", *arguments, "-o", path, "--force")
        page.goto("about:blank")
        page.goto(f"{path.as_uri()}#{fragment}")
        page.wait_for_selector("main[class]")  # The data is decompressed asynchronously.
        return page

    yield open_page
    page.close()
    assert errors == []


def select_view(page, name: str) -> None:
    """Click the tab `name` and wait for its view."""
    page.click(f"#tab-{name}")
    page.wait_for_selector(f"main.{name}")


def read_cells(page, row_selector: str) -> list[list[str]]:
    """Return the cell texts of each row that matches `row_selector`."""
    page.wait_for_selector(row_selector)
    return page.eval_on_selector_all(
        row_selector, "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def parse_number(text: str) -> int:
    """Parse an integer with thousands separators; an empty string is 0."""
    return int(text.replace(",", "") or 0)


def read_counts(
    page, row_selector: str, name_column: int = 2, count_column: int = 1
) -> dict[str, int]:
    """Return the sample count by name for the rows that match `row_selector`."""
    return {
        row[name_column]: parse_number(row[count_column]) for row in read_cells(page, row_selector)
    }
