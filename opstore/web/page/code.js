// Source and assembly of the hottest functions, with the cost of each line.
import { compareByPeriodDescending, data, getSymbolName } from "./data.js";
import { createElement, renderNote, renderSection, renderTable } from "./dom.js";
import {
  formatCount,
  formatShare,
  getAmountHeading,
  renderCostCells,
  renderSymbolCells,
} from "./format.js";
import { isSymbolMatch } from "./search.js";
import { getCurrentScope, state } from "./state.js";

/** The scroll offsets and the selected line of each listing, which outlast a rendering. */
const listingStates = new Map();

function getLineCost(costs) {
  const [samples, period] = costs?.[state.event] ?? [];
  return samples || period ? { samples, period } : null;
}

/** Returns a row, with the `links` of its line and its own `period`. */
function renderListingRow(line, maxPeriod, hasInlined, isLinked) {
  const [kind, position, text, loop, links, selfCosts, inlinedCosts] = line;
  const [selfCost, inlinedCost] = [getLineCost(selfCosts), getLineCost(inlinedCosts)];
  if (kind === "heading") {
    const cell = createElement("td.text", { colSpan: 5 + hasInlined, title: text }, text);
    return createElement("tr.heading", { links }, cell);
  }
  const label = (kind === "instruction" || kind === "source") && (position || "");
  const displayText = { gap: "⋯", pruned: `⋯ ${formatCount(position)} lines pruned` }[kind] ?? text;
  const period = kind === "pruned" ? 0 : (selfCost?.period ?? 0);
  const hasLink = links.some(isLinked);
  return createElement(`tr.${kind}.${hasLink ? "linked" : ""}`, { links, period }, [
    renderCostCells(selfCost, maxPeriod),
    hasInlined &&
      createElement("td.number.quiet", null, inlinedCost && formatShare(inlinedCost.period)),
    createElement(
      "td.number.position.quiet",
      null,
      hasLink ? createElement("button", { type: "button" }, label) : label,
    ),
    createElement("td.loop.quiet", null, loop),
    createElement("td.text", null, displayText),
  ]);
}

/** Returns a scrolling pane. `kind` is "source" or "assembly". */
function renderListingPane(entry, kind) {
  const otherListings = entry[kind === "source" ? "assembly" : "source"];
  const otherLinks = new Set(
    otherListings.flatMap(({ lines }) => lines.flatMap((line) => line[4])),
  );
  const allLines = entry[kind].flatMap(({ lines }) => lines);
  const maxPeriod = Math.max(...allLines.map((line) => getLineCost(line[5])?.period ?? 0));
  const hasInlined = allLines.some((line) => getLineCost(line[6]));
  const headings = ["#Self", getAmountHeading(), ...(hasInlined ? ["#Inlined"] : [])];
  headings.push(kind === "source" ? "#Line" : "#Address", "", "");
  const renderListing = ({ symbol, lines }) => {
    const isContainer = kind === "assembly" && symbol !== getSymbolName(entry.id);
    const rows = lines.map((line) =>
      renderListingRow(line, maxPeriod, hasInlined, (link) => otherLinks.has(link)),
    );
    return [
      isContainer && renderNote(`Inlined into ${symbol}`),
      lines.some((line) => line[1]) && renderTable(`listing.${kind}`, headings, rows),
    ];
  };
  const warnings = new Set(entry[kind].flatMap((listing) => listing.warnings));
  const omittedCount = kind === "assembly" && entry.omittedContainers;
  return renderSection(kind === "source" ? "Source" : "Assembly", [
    [...warnings].map((text) => createElement("p.warning", null, text)),
    omittedCount > 0 &&
      renderNote(
        `Its copies in ${formatCount(omittedCount)} more functions are left out. For all, run `,
        renderAnnotateCommand(entry.id),
      ),
    createElement("div.pane", { id: `pane-${kind}`, tabIndex: 0 }, entry[kind].map(renderListing)),
  ]);
}

function scrollToHottestRow(pane, rows) {
  const [row] = rows.toSorted(compareByPeriodDescending);
  if (!row) return;
  const offset = row.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  pane.scrollTop += offset - pane.clientHeight / 2;
}

/** Opens each of `panes` at its hottest line, and makes a click select a line in all of them. */
function connectPanes(panes, listingState) {
  const listRows = (pane) => [...pane.querySelectorAll("tr.source, tr.instruction")];
  const markSelectedRows = () => {
    for (const row of panes.flatMap(listRows)) {
      row.classList.toggle("chosen", row.links.includes(listingState.link));
    }
  };
  markSelectedRows();
  for (const pane of panes) {
    if (pane.id in listingState) pane.scrollTop = listingState[pane.id];
    else scrollToHottestRow(pane, listRows(pane));
    pane.onscroll = () => {
      if (pane.isConnected) listingState[pane.id] = pane.scrollTop;
    };
    pane.onclick = ({ target }) => {
      const row = target.closest("tr.linked");
      if (!row || !getSelection().isCollapsed) return;
      const otherPane = panes.find((each) => each !== pane);
      const listLinkedRows = (link) =>
        listRows(otherPane).filter((each) => each.links.includes(link));
      listingState.link = row.links.find((link) => listLinkedRows(link).length);
      markSelectedRows();
      scrollToHottestRow(otherPane, listLinkedRows(listingState.link));
    };
  }
}

function renderAnnotateCommand(symbol) {
  const quoteArgument = (text) =>
    /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
  const command = ["opannotate", ...data.arguments, "-s", "-a", "-i", getSymbolName(symbol)];
  return createElement("code", null, command.map(quoteArgument).join(" "));
}

function renderListings(symbol) {
  const entry = data.listings.find((listing) => listing.id === symbol);
  const name = getSymbolName(symbol);
  if (!entry) {
    return hasSelfCost(symbol)
      ? renderNote(
          "Only the hottest functions are listed. For this one, run ",
          renderAnnotateCommand(symbol),
        )
      : renderNote(
          `${name} has no samples in its own code: its cost is in the functions it calls.`,
        );
  }
  const sections = ["source", "assembly"]
    .filter((kind) => entry[kind].length)
    .map((kind) => renderListingPane(entry, kind));
  const key = `${symbol} ${state.event}`;
  if (!listingStates.has(key)) listingStates.set(key, {});
  const panes = sections.map((section) => section.querySelector(".pane"));
  // Scrolling needs a layout, so the panes must be attached first.
  queueMicrotask(() => connectPanes(panes, listingStates.get(key)));
  return createElement("div.panes", null, sections);
}

const hasSelfCost = (symbol) => getCurrentScope().selfCosts.has(symbol);

export function renderCodeView() {
  const entries = data.listings
    .map((entry) => ({ ...entry, ...getLineCost(entry.cost) }))
    .filter((entry) => entry.period && isSymbolMatch(entry.id))
    .sort(compareByPeriodDescending);
  const symbol = state.symbol >= 0 ? state.symbol : entries[0]?.id;
  if (symbol === undefined) {
    return renderNote(data.listings.length ? "Nothing matches." : "No sampled code has a name.");
  }
  const renderRow = (entry) => {
    const [nameCell] = renderSymbolCells(entry.id);
    if (entry.qualifier) {
      nameCell.append(createElement("div.quiet", { title: entry.qualifier }, entry.qualifier));
    }
    const [shareCell] = renderCostCells(entry, entries[0].period);
    return createElement(entry.id === symbol ? "tr.chosen" : "tr", null, shareCell, nameCell);
  };
  return createElement("div.columns.sidebar", null, [
    renderSection(
      "Hottest functions",
      renderTable("listed", ["#Self", "Symbol"], entries.map(renderRow)),
    ),
    createElement("div.listings", null, renderListings(symbol)),
  ]);
}
