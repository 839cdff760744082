"""Every view of the page works from file:// in Firefox."""

from tests.support.binaries import compile_source, find_address, write_recording_at
from tests.support.commands import run_checked
from tests.support.firefox import launch_firefox

SOURCE = "int work(int count) { return count * 77; }\nint main(int count) { return work(count); }\n"
COUNT_PAINTED_PIXELS = """const canvas = document.getElementById("graph");
const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return image.data.filter((value, index) => index % 4 === 3 && value).length;"""
RECORD_ERRORS = """document.body.dataset.errors = "";
addEventListener("error", event => { document.body.dataset.errors += event.message; });"""


def test_every_view_works_in_firefox(project):
    binary = compile_source(SOURCE, project / "app", "-g")
    for name, count in (("old", 10), ("new", 30)):
        counts = {find_address(binary, "work"): count, find_address(binary, "main"): 10}
        recording = write_recording_at(binary, counts)
        run_checked("opstore", "import", recording, "--name", name, "--source-root", project)
    run_checked("opstore", "view", "old", "--against", "new", "-o", "page.html")
    with launch_firefox(project / "firefox") as firefox:
        firefox.send_command("Navigate", url=(project / "page.html").as_uri())
        firefox.click_element(".changes a[href]")
        firefox.run_script(RECORD_ERRORS)
        firefox.find_element(".changes .chosen")
        assert "+200.0%" in firefox.read_text("footer")
        assert firefox.run_script(COUNT_PAINTED_PIXELS) > 1000
        for view, expected in (
            ("summary", "75.00%"),
            ("tree", "75.00%"),
            ("map", "40 samples"),
            ("flame", "40 samples"),
            ("code", "count * 77"),
        ):
            firefox.click_element(f"#tab-{view}")
            assert expected in firefox.read_text(f"main.{view}")
            assert view != "flame" or firefox.run_script(COUNT_PAINTED_PIXELS) > 1000
        firefox.click_element("table.source .position button")
        assert "75.00%" in firefox.read_text(".instruction.chosen")
        firefox.send_command("ElementSendKeys", id=firefox.find_element("#search"), text="work")
        assert "75.00%" in firefox.read_text("#matched")
        assert firefox.run_script("return document.body.dataset.errors") == ""
