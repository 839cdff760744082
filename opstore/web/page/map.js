// Each image's code laid out by address, and coloured by cost.
import {
  compareByPeriodDescending,
  data,
  findListing,
  formatSourceLine,
  getSymbolName,
} from "./data.js";
import { createElement, renderNote, renderSection, renderTable } from "./dom.js";
import {
  formatCost,
  formatCount,
  getAmountHeading,
  getBaseName,
  renderCostCells,
  renderNameCell,
  renderSymbolCells,
} from "./format.js";
import { getSearch } from "./search.js";
import { buildUrl, getCurrentScope, state } from "./state.js";

const CELL_COUNT = 512n;
const OVERVIEW_COLUMNS = 128;
const ZOOMED_COLUMNS = 64;
const MAX_MAPS = 12;
const MAX_ADDRESS_ROWS = 30;
const WORD = 2 ** 32;
/** A cell of this size is found from the high word alone, and a smaller one from an exact offset. */
const HIGH_WORD_CELL_BYTES = 2 ** 44;
// Each address as two words, parsed on first use. BigInt arithmetic is too slow for all of them.
const [highWords, lowWords] = [0, 1].map(() =>
  new Float64Array(data.addresses.symbol.length).fill(-1),
);

function parseAddress(key) {
  const address = data.addresses.address[key];
  highWords[key] = Number.parseInt(address.slice(0, -8) || "0", 16);
  lowWords[key] = Number.parseInt(address.slice(-8) || "0", 16);
}

/** Returns, for each image, the keys in `data.addresses` that have a cost and match the search. */
function groupAddressKeysByImage({ samples, period }) {
  const [symbols, isMatch] = [data.addresses.symbol, getSearch()?.isMatch];
  const keysByImage = data.images.map(() => []);
  for (let key = 0; key < symbols.length; key++) {
    if (!(samples[key] || period[key]) || (isMatch && !isMatch[symbols[key]])) continue;
    if (lowWords[key] < 0) parseAddress(key);
    keysByImage[data.symbols.image[symbols[key]]].push(key);
  }
  return keysByImage;
}

function sumAddressCosts(keys) {
  const costs = getCurrentScope().addressCosts;
  const sumColumn = (column) => keys.reduce((sum, key) => sum + column[key], 0);
  return { samples: sumColumn(costs.samples), period: sumColumn(costs.period) };
}

const isLowerAddress = (left, right) =>
  (highWords[left] - highWords[right] || lowWords[left] - lowWords[right]) < 0;

/** Returns the start address and the cell size, a power of two, that cover `keys`. */
function computeAddressRange(keys) {
  const lowestKey = keys.reduce((lowest, key) => (isLowerAddress(key, lowest) ? key : lowest));
  const highestKey = keys.reduce((highest, key) => (isLowerAddress(highest, key) ? key : highest));
  const [low, high] = [lowestKey, highestKey].map((key) =>
    BigInt(`0x${data.addresses.address[key]}`),
  );
  let bytesPerCell = 1n;
  while (low - (low % bytesPerCell) + bytesPerCell * CELL_COUNT <= high) bytesPerCell *= 2n;
  return [low - (low % bytesPerCell), bytesPerCell];
}

/** Returns the index and the keys of each cell that has any, in order. Other `keys` are dropped. */
function groupKeysByCell(keys, [start, bytesPerCell]) {
  const [startHigh, startLow] = [Number(start >> 32n), Number(BigInt.asUintN(32, start))];
  const cellBytes = Number(bytesPerCell);
  const keysByCell = Map.groupBy(keys, (key) => {
    const lowOffset = cellBytes < HIGH_WORD_CELL_BYTES ? lowWords[key] - startLow : 0;
    return Math.floor(((highWords[key] - startHigh) * WORD + lowOffset) / cellBytes);
  });
  return [...keysByCell]
    .filter(([cell]) => cell >= 0 && cell < CELL_COUNT)
    .sort((left, right) => left[0] - right[0]);
}

function renderHeatGrid(image, cells, [start, bytesPerCell], columns) {
  const [symbols, { period }] = [data.addresses.symbol, getCurrentScope().addressCosts];
  const cellCosts = cells.map(([, keys]) => sumAddressCosts(keys));
  const maxPeriod = Math.max(1, ...cellCosts.map((cost) => cost.period));
  // `range` is the URL's last parameter and needs no escaping, so the cells share this prefix.
  const rangeUrl = buildUrl({ image, range: "-" }).slice(0, -1);
  const links = cells.map(([cell, keys], index) => {
    const [cost, cellStart] = [cellCosts[index], start + BigInt(cell) * bytesPerCell];
    const symbol =
      symbols[keys.reduce((hottest, key) => (period[key] > period[hottest] ? key : hottest))];
    const range = `${cellStart.toString(16)}-${bytesPerCell > CELL_COUNT ? bytesPerCell / CELL_COUNT : 1n}`;
    const title = `${cellStart.toString(16)}  ${getSymbolName(symbol)}\n${formatCost(cost)}`;
    const style = {
      "grid-area": `${Math.floor(cell / columns) + 1} / ${(cell % columns) + 1}`,
      "--heat": `${100 * Math.sqrt(cost.period / maxPeriod)}%`,
    };
    const href = bytesPerCell > 1n ? rangeUrl + range : buildUrl({ symbol, view: "code" });
    const isSelected = keys.some((key) => symbols[key] === state.symbol);
    return createElement(isSelected ? "a.chosen" : "a", { href, title, ariaLabel: title, style });
  });
  const style = { "--columns": columns, "--rows": Number(CELL_COUNT) / columns };
  return [
    createElement("div.heat", { style }, links),
    createElement("p.axis.quiet", null, [
      createElement("code", null, start.toString(16)),
      createElement(
        "span",
        null,
        `${formatCount(bytesPerCell)} byte${bytesPerCell > 1n ? "s" : ""} in a cell`,
      ),
      createElement("code", null, (start + bytesPerCell * CELL_COUNT).toString(16)),
    ]),
  ];
}

function renderAddressRow(addressCost, _, addressCosts) {
  const lines = findListing(addressCost.symbol)?.assembly.flatMap((listing) => listing.lines) ?? [];
  const [, , instruction = ""] = lines.find((line) => line[1] === addressCost.address) ?? [];
  return createElement("tr", null, [
    renderCostCells(addressCost, addressCosts[0].period),
    createElement("td", null, createElement("code", null, addressCost.address)),
    renderSymbolCells(addressCost.symbol)[0],
    renderNameCell(instruction),
    createElement(
      "td.quiet",
      null,
      getBaseName(formatSourceLine(addressCost.symbol, addressCost.address)),
    ),
  ]);
}

/** Returns the costs of the hottest of `keys`. */
function listHottestAddresses(keys) {
  const { samples, period } = getCurrentScope().addressCosts;
  return keys
    .toSorted((left, right) => period[right] - period[left] || left - right)
    .slice(0, MAX_ADDRESS_ROWS)
    .map((key) => ({
      symbol: data.addresses.symbol[key],
      address: data.addresses.address[key],
      samples: samples[key],
      period: period[key],
    }));
}

function renderImageMap(image, imageKeys, isZoomed) {
  const keys = imageKeys.filter((key) => data.addresses.address[key]);
  const pruned = sumAddressCosts(imageKeys.filter((key) => !data.addresses.address[key]));
  const rangeMatch = isZoomed && /^([0-9a-f]+)-([1-9]\d*)$/.exec(state.range);
  const range = rangeMatch
    ? [BigInt(`0x${rangeMatch[1]}`), BigInt(rangeMatch[2])]
    : keys.length > 0 && computeAddressRange(keys);
  const cells = range ? groupKeysByCell(keys, range) : [];
  const shownKeys = rangeMatch ? cells.flatMap(([, cellKeys]) => cellKeys) : keys;
  const title = [
    createElement("a", { href: buildUrl({ image, range: "" }) }, data.images[image]),
    createElement(
      "span.quiet",
      null,
      formatCost(sumAddressCosts(rangeMatch ? shownKeys : imageKeys)),
    ),
  ];
  const headings = ["#Self", getAmountHeading(), "Address", "Symbol", "Instruction", "Line"];
  return renderSection(title, [
    range && renderHeatGrid(image, cells, range, isZoomed ? ZOOMED_COLUMNS : OVERVIEW_COLUMNS),
    pruned.samples + pruned.period > 0 &&
      renderNote(`Pruned from this image's map: ${formatCost(pruned)}`),
    isZoomed &&
      renderTable("spots", headings, listHottestAddresses(shownKeys).map(renderAddressRow)),
  ]);
}

export function renderMapView() {
  const keysByImage = groupAddressKeysByImage(getCurrentScope().addressCosts);
  const isZoomed = state.image >= 0;
  const ranked = [...getCurrentScope().images.values()]
    .sort(compareByPeriodDescending)
    .map(({ key }) => key);
  const images = isZoomed ? [state.image] : ranked.filter((image) => keysByImage[image].length);
  const renderLink = (image, text) =>
    createElement("a", { href: buildUrl({ image, range: "" }) }, text);
  return [
    createElement("div.toolbar", null, [
      isZoomed && renderLink(-1, "← All images"),
      createElement("span.quiet", null, "Click a cell to zoom in, down to the instruction."),
      createElement("span.key.legend", null, "cool", createElement("i.ramp"), "the map's hottest"),
    ]),
    images.slice(0, MAX_MAPS).map((image) => renderImageMap(image, keysByImage[image], isZoomed)),
    images.slice(MAX_MAPS).map((image) => renderNote(renderLink(image, data.images[image]))),
    !images.length && renderNote("Nothing matches."),
  ];
}
