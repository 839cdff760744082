// The callers, callees and threads of the selected symbol.
import { compareByPeriodDescending, data } from "./data.js";
import { createElement, renderNote, renderSection, renderTable } from "./dom.js";
import {
  formatCount,
  getAmountHeading,
  renderCostCells,
  renderSymbolCells,
  renderThreadCell,
} from "./format.js";
import { getSelectionHighlight } from "./search.js";
import { getCurrentScope, state } from "./state.js";

const MAX_CALL_ROWS = 50;

function renderCostTable(title, headings, costMap, renderCells, isTotal = true) {
  const costs = [...costMap.values()].sort(compareByPeriodDescending);
  const rows = costs
    .slice(0, MAX_CALL_ROWS)
    .map((cost) =>
      createElement("tr", null, renderCostCells(cost, costs[0].period), renderCells(cost.key)),
    );
  const costHeadings = [isTotal ? "#Total" : "#Self", getAmountHeading()];
  return renderSection(
    title,
    createElement("div.scrolling", null, [
      rows.length
        ? renderTable(title.toLowerCase(), [...costHeadings, ...headings], rows)
        : renderNote("None."),
      costs.length > rows.length && renderNote(`${formatCount(costs.length - rows.length)} more`),
    ]),
  );
}

function renderCallTables(scope) {
  if (!data.hasTotals && !data.arcs)
    return renderNote("No stacks were recorded. Record with -g to see who calls what.");
  if (data.arcs && scope.isNarrowed)
    return renderNote("OProfile's calls cannot be narrowed. Select all threads to see them.");
  return scope
    .sumCalls(state.symbol)
    .map((costs, index) =>
      renderCostTable(["Callers", "Callees"][index], ["Symbol", "Image"], costs, (symbol) =>
        renderSymbolCells(symbol),
      ),
    );
}

export function renderCallsPanel() {
  if (state.symbol < 0) return renderNote("Select a symbol to see its calls and its threads.");
  const scope = getCurrentScope();
  const threadCosts = scope.sumByThread(getSelectionHighlight().sliceCosts);
  return createElement("div.columns.calls", null, [
    renderCallTables(scope),
    renderCostTable("Threads", ["Thread"], threadCosts, renderThreadCell, data.hasTotals),
  ]);
}
