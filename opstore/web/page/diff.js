// The diff view: a differential flame graph, and the table of `opstore diff`.
import { renderFlameCanvas } from "./canvas.js";
import { data, getImageName, getSymbolName } from "./data.js";
import {
  createElement,
  getElement,
  renderNote,
  renderSection,
  renderTable,
  setChildren,
} from "./dom.js";
import { PRUNED_NAME, renderGraphButtons, renderPrunedLegend } from "./flame.js";
import {
  formatCount,
  formatPeriod,
  formatSignedPercent,
  getBaseName,
  renderImageCell,
  renderNameCell,
  renderSwatch,
} from "./format.js";
import { isNameMatch } from "./search.js";
import { buildUrl, getCurrentScope, state } from "./state.js";

const MAX_DIFF_ROWS = 200;
const CHANGE_HEADINGS = ["#Before", "#After", "#Change", "#Interval", "Verdict"];

/** Maps `change` to a colour: blue at -1 (removed), grey at 0, orange at 1 (added). */
function getChangeColour(change) {
  const strength = Math.min(1, 2.5 * Math.abs(change));
  return `hsl(${change > 0 ? 22 : 208} ${90 * strength}% ${86 - 22 * strength}%)`;
}

/** A compared function has `members`: the names and images of the symbols that it stands for. */
const includesSymbol = (members, symbol) =>
  symbol >= 0 &&
  members.some(([name, image]) => name === getSymbolName(symbol) && image === getImageName(symbol));

const isComparedMatch = (name, image, members) =>
  isNameMatch(name, image) || members.some((member) => isNameMatch(...member));

let symbolIdsByName;

/** Returns the hottest symbol among `members`, or -1 for a function that the other views lack. */
function findSymbolId(members) {
  symbolIdsByName ??= Map.groupBy(data.symbols.name.keys(), (symbol) => getSymbolName(symbol));
  const symbols = members.flatMap(([name]) => symbolIdsByName.get(name) ?? []);
  return symbols.find((symbol) => includesSymbol(members, symbol)) ?? -1;
}

const formatChangePercent = (row) =>
  row.change_percent === null ? (row.after ? "new" : "") : formatSignedPercent(row.change_percent);

const formatChange = (row) =>
  `${formatPeriod(row.before)} → ${formatPeriod(row.after)} · ${formatChangePercent(row)} · ${data.diff.basis}`;

function renderDifferentialGraph(graph) {
  const { names } = data.diff;
  return renderFlameCanvas(graph, {
    getName: (symbol) => names[symbol][0],
    isSelected: (symbol) => includesSymbol(names[symbol][2], state.symbol),
    isFaded: (symbol) => !isComparedMatch(...names[symbol]),
    selectFrame: (frame) => ({ symbol: findSymbolId(names[graph.symbol[frame]][2]) }),
    getColour(frame) {
      const [before, after] = [graph.before[frame], graph.after[frame]];
      return getChangeColour((after - before) / (after + before || 1));
    },
    describeFrame(frame) {
      const [before, after] = [graph.before[frame], graph.after[frame]];
      const [name, image] = names[graph.symbol[frame]] ?? [PRUNED_NAME];
      const percent = before ? (100 * after) / before - 100 : null;
      return [name, formatChange({ before, after, change_percent: percent }), image];
    },
  });
}

function renderChangeCells(row, formatAmount) {
  const formatBound = (value) => (value === null ? "∞" : formatSignedPercent(value));
  return [
    createElement("td.number", null, formatAmount(row.before)),
    createElement("td.number", null, formatAmount(row.after)),
    createElement("td.number", null, formatChangePercent(row)),
    createElement("td.number.quiet", null, `${formatBound(row.low)} to ${formatBound(row.high)}`),
    createElement(`td.${row.verdict}`, null, row.verdict),
  ];
}

function renderChangeRow(row) {
  const symbol = findSymbolId(row.members);
  const name = createElement("a", symbol >= 0 ? { href: buildUrl({ symbol }) } : null, row.symbol);
  return createElement(includesSymbol(row.members, state.symbol) ? "tr.chosen" : "tr", null, [
    renderChangeCells(row, formatPeriod),
    renderNameCell(row.symbol, name),
    renderImageCell(row.image),
  ]);
}

function renderRunTotals() {
  const formatNanoseconds = (value) =>
    value >= 1e9 ? `${(value / 1e9).toFixed(2)} s` : `${(value / 1e6).toFixed(1)} ms`;
  const rows = data.diff.runTotals.map((row) =>
    createElement("tr", null, renderChangeCells(row, formatNanoseconds), renderNameCell(row.name)),
  );
  return renderSection("Run totals", renderTable("totals", [...CHANGE_HEADINGS, "Time"], rows));
}

/** Returns the footer's content. The other views' footer has sums over the runs of one side. */
function renderSelectedChange(rows, omittedCount) {
  const row = rows.find(({ members }) => includesSymbol(members, state.symbol));
  const name = getSymbolName(state.symbol);
  const absence = omittedCount ? "not among the largest changes" : "none on either side";
  return [
    createElement("strong", { title: name }, name),
    createElement("span.quiet", null, getBaseName(getImageName(state.symbol))),
    createElement(
      "span",
      null,
      createElement("span.quiet", null, "Self "),
      row ? formatChange(row) : absence,
    ),
    createElement("a", { href: buildUrl({ symbol: -1 }), ariaLabel: "Clear the selection" }, "✕"),
  ];
}

export function renderDiffView() {
  const { name: recordedName } = getCurrentScope().event;
  const name = data.diff.eventAliases[recordedName] ?? recordedName;
  if (!data.diff.graphs[name]) return renderNote(`${name} was not recorded on both sides.`);
  const eventRows = data.diff.rows.filter((row) => row.event === name);
  const rows = eventRows.filter((row) => isComparedMatch(row.symbol, row.image, row.members));
  const omittedCount = data.diff.omitted[name] ?? 0;
  const hiddenCount = omittedCount + Math.max(0, rows.length - MAX_DIFF_ROWS);
  if (state.symbol >= 0) {
    // This runs after the page has rendered its own footer.
    queueMicrotask(() =>
      setChildren(getElement("selected"), renderSelectedChange(eventRows, omittedCount)),
    );
  }
  const legendItems = [
    renderSwatch(getChangeColour(-1), "less"),
    renderSwatch(getChangeColour(0), "equal"),
    renderSwatch(getChangeColour(1), "more"),
  ];
  const headings = [...CHANGE_HEADINGS, "Symbol", "Image"];
  return [
    createElement("div.toolbar", null, [
      renderGraphButtons(),
      createElement(
        "span.quiet",
        null,
        "Width is both sides together, in all processes. Only the table allows for noise.",
      ),
      createElement("span.legend", null, legendItems, renderPrunedLegend()),
    ]),
    renderDifferentialGraph(data.diff.graphs[name][state.inverted]),
    data.diff.notes.map((text) => createElement("p.warning", null, text)),
    data.diff.runTotals.length > 0 && renderRunTotals(),
    renderSection(
      ["Changes", createElement("span.quiet", null, data.diff.title)],
      [
        renderTable("changes", headings, rows.slice(0, MAX_DIFF_ROWS).map(renderChangeRow)),
        hiddenCount > 0 &&
          renderNote(
            `${formatCount(hiddenCount)} smaller changes are left out: opstore diff has them all.`,
          ),
      ],
    ),
  ];
}

if (data.diff) getElement("selected").dataset.side = data.diff.shownSide;
