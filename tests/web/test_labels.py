"""Abbreviated names keep the part that tells them apart, in the page and in the SVG."""

# ruff: noqa: F811 (fixtures are imported)

import re
from xml.etree import ElementTree

import pytest

from opstore.export.labels import Labeler
from tests.support.browser import browser, view  # noqa: F401
from tests.support.commands import run_checked
from tests.support.machine import REPOSITORY
from tests.support.stacks import add_session

MAP_TYPE = "std::map<int, std::vector<int, std::allocator<int> >, std::less<int> >"
CASES = [
    (f"{MAP_TYPE}::operator[](int const&)", 16, "map::operator[]"),
    (f"{MAP_TYPE}::find(int const&) const", 28, "std::map::find(int const&)"),
    ("geometry::operator/(Größe const&, Größe const&)", 12, "operator/"),
    ("bool geometry::operator< <int>(Box<int> const&)", 20, "geometry::operator<"),
    ("(anonymous namespace)::Hasher::operator()(int) const", 18, "Hasher::operator()"),
    ("std::vector<int> load<int>(char const*) (.cold)", 8, "load"),
    ("K.run (/long/directory/of/the/app.py)", 16, "K.run (app.py)"),
    ("K.stop (/long/directory/of/the/app.py)", 8, "K.stop"),
    ("(anonymous) (/long/directory/index.js:12:3)", 14, "index.js:12:3"),
    ("/usr/lib/x86_64-linux-gnu/libcrypto.so.3", 16, "libcrypto.so.3"),
    ("example.com/project/store.(*Index).Lookup.func1", 22, "(*Index).Lookup.func1"),
    ("org.example.Table.<init>(int, java.lang.String)", 14, "Table.<init>"),
    ("<app::Row<T> as core::fmt::Debug>::fmt::h0123456789abcdef", 10, "Row::fmt"),
    ("parse_configuration.constprop.0", 13, "parse_…prop.0"),
    ("__memmove_erms", 13, "…memmove_erms"),
    ("process_request_header", 13, "proces…header"),
]
OVERLOADS = [f"void app::Sorter::sort<{name}>({name}*, unsigned long)" for name in ("int", "float")]
CJK_NAMES = [f"计算所有输入数据的校验和并且写入结果{suffix}" * 2 for suffix in "甲乙丙丁戊己"]


@pytest.mark.parametrize(("name", "max_cells", "expected"), CASES)
def test_label_keeps_the_distinctive_part(name, max_cells, expected):
    assert Labeler([name]).fit_label(name, max_cells) == expected


def test_names_with_one_abbreviation_get_a_distinctive_word():
    labeler = Labeler(OVERLOADS)
    assert [labeler.fit_label(name, 12) for name in OVERLOADS] == ["sort …int", "sort …float"]


def test_page_and_svg_abbreviate_alike(browser):
    names = [name for name, _, _ in CASES] + OVERLOADS + ["", "(", "a<b", "::", "x (y)"]
    source = (REPOSITORY / "opstore/web/page/labels.js").read_text()
    source = re.sub(r"(?m)^import .*|^export ", "", source.partition("new MutationObserver")[0])
    page = browser.new_page()
    actual = page.evaluate(
        f"""names => {{ {source}
        const fitLabel = createLabeler(names, text => text.length);
        return names.map(name => Array.from({{length: 60}}, (_, width) => fitLabel(name, width))); }}""",
        names,
    )
    page.close()
    labeler = Labeler(names)
    assert actual == [[labeler.fit_label(name, width) for width in range(60)] for name in names]


def test_wide_characters_stay_inside_their_svg_frames(browser, project):
    add_session("one", {f"main;{name}": 5 for name in CJK_NAMES})
    run_checked("opstore", "export", "--to", "svg", "-o", "flame.svg")
    labels = [text.text for text in ElementTree.parse("flame.svg").iterfind("{*}g/{*}text")]
    assert len(set(labels)) == len(CJK_NAMES) + 1
    page = browser.new_page()
    page.goto((project / "flame.svg").as_uri())
    margins = page.evaluate(
        """[...document.querySelectorAll("g text")].map(
        text => text.previousSibling.getBBox().width - text.getBBox().width)"""
    )
    page.close()
    assert min(margins) > 0


@pytest.mark.parametrize("view_name", ["diff", "summary", "tree"])
def test_tables_tell_long_names_apart_in_a_narrow_window(view, view_name):
    methods = ("find", "erase", "operator[]")
    add_session("one", {f"main;{MAP_TYPE}::{method}(int const&)": 5 for method in methods})
    page = view("one", "--against", "one", fragment=f"view={view_name}")
    page.set_viewport_size({"width": 700, "height": 800})
    page.reload()
    page.wait_for_selector("[data-label]")
    labels = page.eval_on_selector_all("[data-label]", "all => all.map(each => each.dataset.label)")
    assert all(any(f"map::{method}" in label for label in labels) for method in methods), labels
