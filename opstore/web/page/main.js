// The page layout: tabs, controls, keyboard shortcuts, and the selected symbol.
import { renderCodeView } from "./code.js";
import { createZeroCost, data, getImageName, getSymbolName, sumCosts } from "./data.js";
import { renderDiffView } from "./diff.js";
import { createElement, getElement, setChildren } from "./dom.js";
import { renderFlameView } from "./flame.js";
import { formatCost, formatCount, formatShare, getBaseName } from "./format.js";
import { renderMapView } from "./map.js";
import { getSearch } from "./search.js";
import {
  buildUrl,
  canNarrowView,
  getCurrentScope,
  getZoomChanges,
  PersistentMap,
  readUrl,
  state,
  updateState,
} from "./state.js";
import { renderTimeStrip } from "./strip.js";
import { renderSummaryView } from "./summary.js";
import { commands, contextGroupsByTag, processes, threads } from "./threads.js";
import { renderTimeline } from "./timeline.js";
import { renderTreeView } from "./tree.js";

const VIEWS = [
  ...(data.diff ? [["diff", "Diff", renderDiffView]] : []),
  ["summary", "Summary", renderSummaryView],
  ["tree", "Tree", renderTreeView],
  ["map", "Map", renderMapView],
  ["flame", "Flame graph", renderFlameView],
  ["code", "Code", renderCodeView],
];

const MAX_MENU_GROUP_SIZE = 500;
const preferences = new PersistentMap("preferences");

function renderNarrowingNote() {
  if (canNarrowView() || !(state.thread || state.time)) return null;
  const selection = [
    contextGroupsByTag.get(state.thread)?.label,
    state.time && `--time ${state.time}`,
  ];
  const text = `This view counts all threads and all time. It cannot be narrowed to ${selection.filter(Boolean).join(" and ")}.`;
  return createElement("p.warning", { id: "unnarrowed" }, text);
}

function renderSearchResult() {
  const search = getSearch();
  if (search?.error)
    return createElement("p.warning", { id: "search-error", role: "alert" }, search.error);
  // The Diff view compares two profiles, so it has no single share.
  if (!search || state.view === "diff") return null;
  const scope = getCurrentScope();
  const share = formatShare(sumCosts(scope.sumByThread(search.sliceCosts).values()).period);
  const selfCost = sumCosts([...scope.selfCosts.values()].filter(({ key }) => search.isMatch[key]));
  const counts = [
    [search.symbols.size, "symbol"],
    [search.images.size, "image"],
  ]
    .filter(([count]) => count)
    .map(([count, noun]) => `${formatCount(count)} ${noun}${count > 1 ? "s" : ""}`);
  return createElement("p", null, [
    createElement("strong", { id: "matched" }, `Matched: ${share} in ${counts.join(" and ")}`),
    data.hasTotals &&
      createElement("span.quiet", null, ` with callees, ${formatShare(selfCost.period)} self`),
  ]);
}

/** Focuses the element of the current view that the arrow keys act on. */
function focusView() {
  const view = getElement("view");
  const target =
    view.querySelector("#graph, tr.chosen .fold") ?? view.querySelector(".fold") ?? view;
  target.focus({ preventScroll: true });
}

function restoreFocus(focusedId, isNewView) {
  const element = getElement(focusedId);
  if (element && !isNewView && !element.matches("nav a")) element.focus({ preventScroll: true });
  else focusView();
}

function renderSelectedSymbol() {
  if (state.symbol < 0) return null;
  const scope = getCurrentScope();
  const renderCost = (label, cost) =>
    createElement(
      "span",
      null,
      createElement("span.quiet", null, label),
      formatCost(cost ?? createZeroCost()),
    );
  return [
    createElement("strong", { title: getSymbolName(state.symbol) }, getSymbolName(state.symbol)),
    createElement("span.quiet", null, getBaseName(getImageName(state.symbol))),
    renderCost("Self ", scope.selfCosts.get(state.symbol)),
    data.hasTotals && renderCost("Total ", scope.sumTotal(state.symbol)),
    createElement("a", { href: buildUrl({ symbol: -1 }), ariaLabel: "Clear the selection" }, "✕"),
  ];
}

function renderPage() {
  readUrl();
  const focusedId = document.activeElement.id;
  const [currentView, , renderView] = VIEWS.find(([view]) => view === state.view) ?? VIEWS[0];
  state.view = currentView;
  const renderTab = ([view, text], index) => {
    const ariaCurrent = view === currentView ? "page" : null;
    return createElement(
      "a",
      {
        id: `tab-${view}`,
        href: buildUrl({ view }),
        title: `Key ${index + 1}`,
        ariaCurrent,
      },
      text,
    );
  };
  setChildren(getElement("views"), VIEWS.map(renderTab));
  addSelectedThreadToMenu();
  for (const name of ["event", "thread", "search"]) {
    if (getElement(name).value !== String(state[name])) getElement(name).value = state[name];
  }
  getElement("thread").disabled = !canNarrowView();
  document.documentElement.style.colorScheme = preferences.get("theme") ?? "";
  getElement("tip").hidden = true;
  setChildren(getElement("strip"), renderTimeStrip(), canNarrowView() && renderTimeline());
  setChildren(getElement("status"), renderNarrowingNote(), renderSearchResult());
  setChildren(getElement("selected"), renderSelectedSymbol());
  setChildren(getElement("view"), renderView());
  const isNewView = getElement("view").className !== currentView;
  if (isNewView) getElement("view").scrollTop = 0;
  getElement("view").className = currentView;
  restoreFocus(focusedId, isNewView);
}

function populateEventMenu() {
  const options = data.events.map(({ name }, value) => createElement("option", { value }, name));
  setChildren(getElement("event"), options);
  getElement("event").onchange = ({ target }) => updateState({ event: Number(target.value) });
}

function populateThreadMenu() {
  const renderGroup = ([label, groups]) =>
    groups.length > 1 &&
    createElement(
      "optgroup",
      {
        label:
          groups.length > MAX_MENU_GROUP_SIZE
            ? `${label}: the ${MAX_MENU_GROUP_SIZE} busiest`
            : label,
      },
      groups.slice(0, MAX_MENU_GROUP_SIZE).map(renderOption),
    );
  const renderOption = ({ tag, label }) => createElement("option", { value: tag }, label);
  const groups = Object.entries({
    // A command that names one thread would only repeat it.
    Commands: commands.length === threads.length ? [] : commands,
    Processes: processes,
    Threads: threads,
  });
  const menu = getElement("thread");
  setChildren(menu, renderOption({ tag: "", label: "All threads" }), groups.map(renderGroup));
  menu.hidden = menu.length < 2;
  menu.onchange = () => updateState({ thread: menu.value });
}

/** A lane, a table or a URL can select a thread that the menu does not list. */
function addSelectedThreadToMenu() {
  const menu = getElement("thread");
  if ([...menu.options].some(({ value }) => value === state.thread)) return;
  menu.append(
    createElement("option", { value: state.thread }, contextGroupsByTag.get(state.thread).label),
  );
  menu.hidden = false;
}

function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") {
    if (event.target === getElement("search")) focusView();
    updateState(
      state.search ? { search: "" } : { ...getZoomChanges([]), symbol: -1, image: -1, range: "" },
    );
  } else if (event.key === "Enter" && event.target === getElement("search")) focusView();
  else if (event.target.matches("input, select")) return;
  else if (event.key === "/") getElement("search").focus();
  else if (VIEWS[event.key - 1]) updateState({ view: VIEWS[event.key - 1][0] });
  else return;
  event.preventDefault();
}

populateEventMenu();
populateThreadMenu();
// A search adds one history entry, regardless of the number of keystrokes.
getElement("search").oninput = ({ target }) => {
  updateState({ search: target.value }, Boolean(state.search));
};
getElement("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  preferences.set("theme", isDark ? "light" : "dark");
  renderPage();
};
matchMedia("(prefers-color-scheme: dark)").onchange = renderPage;
addEventListener("keydown", handleKeyDown);
addEventListener("popstate", renderPage);
addEventListener("resize", renderPage);
renderPage();
