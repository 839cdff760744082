// The summary view: sessions, top costs, and lost and unsymbolized samples.
import { compareByPeriodDescending, data, sumCosts } from "./data.js";
import { createElement, renderNote, renderSection, renderTable } from "./dom.js";
import {
  formatCount,
  formatFixed,
  formatPercent,
  formatPeriod,
  formatShare,
  getAmountHeading,
  isDurationEvent,
  renderCostCells,
  renderNameCell,
  renderSymbolCells,
  renderThreadCell,
} from "./format.js";
import { getBinStart } from "./scope.js";
import { getSearch, isSymbolMatch } from "./search.js";
import { buildUrl, getCurrentScope } from "./state.js";

const SUMMARY_ROWS = 15;
const SESSION_FIELDS = ["name", "program", "started", "host", "events", "labels"];

const renderStatistic = (label, value, detail) =>
  createElement(
    "div",
    null,
    createElement("dt", null, label),
    createElement("dd", null, value),
    createElement("dd.quiet", null, detail),
  );

function renderStatistics() {
  const { event, totalCost, bins, isNarrowed } = getCurrentScope();
  const { lost, unnamed } = data.counters;
  const sessions = `${formatCount(data.sessionCount)} session${data.sessionCount > 1 ? "s" : ""}`;
  const seconds = bins ? getBinStart(bins[1]) - getBinStart(bins[0]) : data.duration;
  const counterScope = isNarrowed ? ", in all threads and time" : "";
  const share = formatShare(totalCost.period);
  const periodDetail = isDurationEvent()
    ? `${share} of the total, summed over threads`
    : "in these samples";
  return createElement("dl.figures", null, [
    !isDurationEvent() &&
      renderStatistic(
        "Samples",
        formatCount(totalCost.samples),
        `${share} of those ${bins ? "in the range" : "recorded"}`,
      ),
    renderStatistic(event.name, formatPeriod(totalCost.period), periodDetail),
    renderStatistic(
      "Duration",
      `${formatFixed(seconds, 2)} s`,
      bins ? "the selected range" : sessions,
    ),
    renderStatistic(
      "Lost",
      formatPercent(lost, lost + data.recorded),
      `${formatCount(lost)} samples${counterScope}`,
    ),
    renderStatistic(
      "No name",
      formatPercent(unnamed, data.recorded),
      `${formatCount(unnamed)} samples${counterScope}`,
    ),
  ]);
}

function renderTopCosts(name, headings, costs, renderCells) {
  const ranked = [...costs].sort(compareByPeriodDescending);
  const renderRow = (cost) =>
    createElement("tr", null, renderCostCells(cost, ranked[0].period), renderCells(cost.key));
  const omittedCount = ranked.length - SUMMARY_ROWS;
  return [
    renderTable(
      name,
      [name === "threads" ? "#Total" : "#Self", getAmountHeading(), ...headings],
      ranked.slice(0, SUMMARY_ROWS).map(renderRow),
    ),
    omittedCount > 0 &&
      renderNote(
        createElement(
          name === "threads" ? "span" : "a",
          name === "threads" ? null : { href: buildUrl({ view: "tree" }) },
          `${formatCount(omittedCount)} more`,
        ),
      ),
  ];
}

function renderImageLink(image) {
  const href = buildUrl({ view: "map", image, range: "" });
  return renderNameCell(data.images[image], createElement("a", { href }, data.images[image]));
}

function renderSessions() {
  const renderTextRow = (cells) =>
    createElement(
      "tr",
      null,
      cells.map((text) => createElement("td", null, text)),
    );
  const sessions = data.sessions.map((session) =>
    renderTextRow(SESSION_FIELDS.map((name) => session[name])),
  );
  const headings = SESSION_FIELDS.map((name) => name[0].toUpperCase() + name.slice(1));
  const unlisted = data.sessionCount - sessions.length;
  return [
    renderSection("Recorded", [
      renderTable("sessions", headings, sessions),
      unlisted > 0 && renderNote(`${formatCount(unlisted)} more sessions are not listed.`),
      data.time.missingReason && renderNote(`There is no timeline. ${data.time.missingReason}`),
      data.selection && renderNote("Selection: ", createElement("code", null, data.selection)),
    ]),
    data.problems.length > 0 &&
      renderSection(
        "Missing names",
        renderTable("problems", ["Image", "Why"], data.problems.map(renderTextRow)),
      ),
  ];
}

export function renderSummaryView() {
  const scope = getCurrentScope();
  const selfCosts = [...scope.selfCosts.values()].filter(({ key }) => isSymbolMatch(key));
  const images = [...Map.groupBy(selfCosts, ({ key }) => data.symbols.image[key])].map(
    ([key, costs]) => ({ key, ...sumCosts(costs) }),
  );
  const threadCosts = scope.sumByThread(getSearch()?.sliceCosts).values();
  const renderFlameLinkCells = (symbol) => renderSymbolCells(symbol, { view: "flame" });
  return [
    renderStatistics(),
    data.notes.map((text) => createElement("p.warning", null, text)),
    createElement("div.columns", null, [
      renderSection(
        "Hottest symbols",
        renderTopCosts("symbols", ["Symbol", "Image"], selfCosts, renderFlameLinkCells),
      ),
      createElement("div", null, [
        renderSection("Images", renderTopCosts("images", ["Image"], images, renderImageLink)),
        renderSection(
          "Threads",
          renderTopCosts("threads", ["Thread"], threadCosts, renderThreadCell),
        ),
      ]),
    ]),
    renderSessions(),
  ];
}
