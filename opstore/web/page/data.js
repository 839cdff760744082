// The profile, decompressed, and lookups in its tables.
import { getElement } from "./dom.js";
import { unpackTable } from "./unpack.js";

function decodeColumns(columns) {
  for (const [name, column] of Object.entries(columns ?? {})) {
    if (column.factor) columns[name] = column.multiples.map((value) => value * column.factor);
  }
}

/** Adds each slice's `sliceSamples` and `slicePeriod`, and each row's `key`. */
function indexSlices(rows) {
  const { event, slice, keyDelta: keys, samples, period } = rows;
  const sliceSamples = new Float64Array(event.length);
  const slicePeriod = new Float64Array(event.length);
  for (let row = 0, key = 0; row < keys.length; row++) {
    key += keys[row];
    keys[row] = key;
    sliceSamples[slice[row]] += samples[row];
    slicePeriod[slice[row]] += period[row];
  }
  Object.assign(rows, { sliceSamples, slicePeriod, key: keys, keyDelta: null });
}

export const data = JSON.parse(getElement("data").textContent);
const PACKED_TABLES = ["tree", "nodeRows", "addresses", "addressRows", "symbols", "arcs"];
await Promise.all(PACKED_TABLES.map((name) => unpackTable(data[name])));
indexSlices(data.nodeRows);
indexSlices(data.addressRows);
for (const graph of Object.values(data.diff?.graphs ?? {}).flat()) decodeColumns(graph);

export const getSymbolName = (symbol) => data.symbols.name[symbol];
export const getImageName = (symbol) => data.images[data.symbols.image[symbol]];
export const createZeroCost = () => ({ samples: 0, period: 0 });
export const compareByPeriodDescending = (left, right) => right.period - left.period;

export function addCost(sum, cost) {
  sum.samples += cost.samples;
  sum.period += cost.period;
  return sum;
}

export const sumCosts = (costs) => [...costs].reduce(addCost, createZeroCost());

export const findListing = (symbol) => data.listings.find((listing) => listing.id === symbol);

/** Returns the sampled addresses of the symbols that `isSelected` accepts. */
export function listAddressCosts({ samples, period }, isSelected) {
  const { symbol, address } = data.addresses;
  const costs = [];
  for (let key = 0; key < symbol.length; key++) {
    if (!(samples[key] || period[key]) || !isSelected(symbol[key])) continue;
    costs.push({
      key,
      symbol: symbol[key],
      address: address[key],
      samples: samples[key],
      period: period[key],
    });
  }
  return costs;
}

/** Returns "FILE:LINE", or "" if the line is unknown. */
export function formatSourceLine(symbol, address) {
  const [file, line] = data.lines[symbol]?.[address] ?? [];
  return file === undefined ? "" : `${data.files[file]}:${line}`;
}
