// Image, symbol, line and address, as an expandable table.
import {
  createZeroCost,
  data,
  formatSourceLine,
  getImageName,
  getSymbolName,
  listAddressCosts,
  sumCosts,
} from "./data.js";
import { createElement, renderNote, renderTable } from "./dom.js";
import { formatCount, getAmountHeading, renderCostCells } from "./format.js";
import { isSymbolMatch } from "./search.js";
import { getCurrentScope, PersistentMap, state, updateState } from "./state.js";

const INITIAL_ROW_LIMIT = 25;
const ROW_LIMIT_INCREMENT = 200;
const COMPARATORS = {
  self: (left, right) => right.selfCost.period - left.selfCost.period,
  total: (left, right) =>
    (right.total ?? right.selfCost).period - (left.total ?? left.selfCost).period,
  name: (left, right) => (left.name < right.name ? -1 : Number(left.name > right.name)),
};
const expandedById = new PersistentMap(`expanded ${data.tree.symbol.length}`);
const rowLimits = new PersistentMap(`rows ${data.tree.symbol.length}`);
const requestRender = () => dispatchEvent(new PopStateEvent("popstate"));

function buildAddressNodes(symbol) {
  const costs = listAddressCosts(getCurrentScope().addressCosts, (other) => other === symbol);
  const createLeafNode = (selfCost) => ({
    id: `${symbol}-${selfCost.address}`,
    name: selfCost.address || "[pruned addresses]",
    selfCost,
  });
  if (!data.lines[symbol]) return costs.map(createLeafNode);
  const lines = Map.groupBy(costs, ({ address }) =>
    address ? formatSourceLine(symbol, address) || "[no line]" : "[pruned]",
  );
  return [...lines].map(([name, lineCosts]) => ({
    id: `${symbol}-line-${name}`,
    name,
    selfCost: sumCosts(lineCosts),
    getChildren: () => lineCosts.map(createLeafNode),
  }));
}

function buildImageNodes() {
  const { selfCosts, total } = getCurrentScope();
  const isImageSelected = (symbol) => data.selectedImages?.includes(getImageName(symbol)) ?? true;
  const symbols = [...new Set([...selfCosts.keys(), ...(total?.keys() ?? [])])]
    .filter((symbol) => isSymbolMatch(symbol) && isImageSelected(symbol))
    .map((symbol) => ({
      id: `symbol-${symbol}`,
      name: getSymbolName(symbol),
      symbol,
      selfCost: selfCosts.get(symbol) ?? createZeroCost(),
      total: total?.get(symbol),
      getChildren: selfCosts.has(symbol) && (() => buildAddressNodes(symbol)),
    }));
  const images = [...Map.groupBy(symbols, (node) => data.symbols.image[node.symbol])];
  return images.map(([image, nodes]) => {
    const cost = sumCosts(nodes.map((node) => node.selfCost));
    const isOpen =
      Boolean(state.search) ||
      image === data.symbols.image[state.symbol] ||
      cost.period >= getCurrentScope().totalCost.period / 10;
    return {
      id: `image-${image}`,
      name: data.images[image],
      selfCost: cost,
      isOpen,
      getChildren: () => nodes,
    };
  });
}

function renderTreeRow(node, depth, isOpen, fullScalePeriod) {
  const onclick = () => {
    expandedById.set(node.id, !isOpen);
    if (node.symbol === undefined || node.symbol === state.symbol) requestRender();
    else updateState({ symbol: node.symbol });
  };
  const style = { "--depth": depth };
  const label = node.getChildren
    ? createElement(
        "button.fold",
        { id: node.id, onclick, ariaExpanded: String(isOpen) },
        node.name,
      )
    : createElement("button.fold", { id: node.id, onclick: node.onclick }, node.name);
  return createElement(`tr.depth${depth}.${node.symbol === state.symbol ? "chosen" : ""}`, null, [
    renderCostCells(node.selfCost, fullScalePeriod),
    getCurrentScope().total && renderCostCells(node.total),
    createElement("td.name", { style, title: node.name }, label),
  ]);
}

function renderTreeRows(nodes, depth, parent) {
  const compareNodes = Object.hasOwn(COMPARATORS, state.sort)
    ? COMPARATORS[state.sort]
    : COMPARATORS.self;
  nodes.sort((left, right) =>
    state.ascending ? compareNodes(right, left) : compareNodes(left, right),
  );
  const limit = rowLimits.get(parent) ?? INITIAL_ROW_LIMIT;
  const isVisible = (node, index) => index < limit || node.symbol === state.symbol;
  const fullScalePeriod = nodes.reduce(
    (maximum, node) => Math.max(maximum, node.selfCost.period),
    0,
  );
  const rows = nodes.filter(isVisible).map((node) => {
    const isOpen = Boolean(node.getChildren && (expandedById.get(node.id) ?? node.isOpen));
    return [
      renderTreeRow(node, depth, isOpen, fullScalePeriod),
      isOpen && renderTreeRows(node.getChildren(), depth + 1, node.id),
    ];
  });
  const hiddenNodes = nodes.filter((node, index) => !isVisible(node, index));
  if (!hiddenNodes.length) return rows;
  const showMoreNode = {
    id: `${parent}-more`,
    name: `${formatCount(hiddenNodes.length)} more…`,
    selfCost: sumCosts(hiddenNodes.map((node) => node.selfCost)),
    onclick() {
      rowLimits.set(parent, limit + ROW_LIMIT_INCREMENT);
      requestRender();
    },
  };
  return [rows, renderTreeRow(showMoreNode, depth, false, Infinity)];
}

function renderSortHeading(spec, sort, text) {
  const isCurrent = state.sort === sort;
  const onclick = () => updateState({ sort, ascending: Number(isCurrent && !state.ascending) });
  const isAscending = Boolean(state.ascending) !== (sort === "name");
  const ariaSort = isCurrent ? (isAscending ? "ascending" : "descending") : null;
  return createElement(
    spec,
    { ariaSort },
    createElement("button", { id: `sort-${sort}`, onclick }, text),
  );
}

function handleTreeKeyDown(event) {
  const buttons = [...event.currentTarget.querySelectorAll(".fold")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const expectedExpanded = { ArrowRight: "false", ArrowLeft: "true" }[event.key];
  if (event.altKey) return;
  if (step) buttons[buttons.indexOf(event.target) + step]?.focus();
  else if (expectedExpanded && event.target.ariaExpanded === expectedExpanded) event.target.click();
  else return;
  event.preventDefault();
}

export function renderTreeView() {
  const nodes = buildImageNodes();
  if (!nodes.length) return renderNote("Nothing matches.");
  const headings = [
    renderSortHeading("th.number", "self", "Self"),
    getAmountHeading(),
    ...(getCurrentScope().total
      ? [renderSortHeading("th.number", "total", "Total"), getAmountHeading()]
      : []),
    renderSortHeading("th", "name", "Image, symbol, line and address"),
  ];
  return createElement(
    "div",
    { onkeydown: handleTreeKeyDown },
    renderTable("tree", headings, renderTreeRows(nodes, 0, "top")),
  );
}
