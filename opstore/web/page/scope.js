// Sums over the samples of one event, in the selected threads and time range.
import { data, sumCosts } from "./data.js";
import {
  CostColumns,
  NODE_COUNT,
  nodeSymbols,
  SYMBOL_COUNT,
  sumCallCosts,
  sumInclusiveCosts,
  sumSymbolSubtrees,
} from "./stacks.js";
import { contextGroupsByTag, threadByContext, threads } from "./threads.js";

// Every scope reuses these, because touching new memory costs more than the sums do.
const prefixSumBuffers = Array.from(
  { length: data.selectedImages ? 2 : 1 },
  () => new CostColumns(NODE_COUNT + 1),
);

/** Returns the first bin and the end bin of "START,END" in seconds, or null if it has none. */
export function parseTimeRange(text) {
  const { start, end, step, count } = data.time;
  const bounds = text.split(",").map((bound) => bound.trim());
  if (!count || bounds.length !== 2) return null;
  const [firstBin, endBin] = bounds.map((bound, index) => {
    const time = bound ? Math.round(Number(bound) * 1e9) : [start, end][index];
    return time >= end ? count : Math.max(Math.ceil((time - start) / step - 0.5), 0);
  });
  return firstBin < endBin ? [firstBin, endBin] : null;
}

/** Returns the seconds at which `bin` starts. */
export const getBinStart = (bin) =>
  Math.min(data.time.start + bin * data.time.step, data.time.end) / 1e9;

/** The inverse of `parseTimeRange`, and the value of --time that selects the same samples. */
export const formatTimeRange = (bins) => bins.map(getBinStart).join(",");

/** Returns, for each slice of `data.nodeRows`, the cost of the nodes that `isMarked` marks. */
export function sumMarkedSlices(isMarked) {
  const { event, slice, key, samples, period } = data.nodeRows;
  const sums = new CostColumns(event.length);
  for (let row = 0; row < key.length; row++) {
    if (!isMarked[key[row]]) continue;
    sums.samples[slice[row]] += samples[row];
    sums.period[slice[row]] += period[row];
  }
  return sums;
}

function markSlices(rows, slices) {
  const isSelected = new Uint8Array(rows.event.length);
  for (const slice of slices) isSelected[slice] = 1;
  return isSelected;
}

function sumAddressRows(slices) {
  const { slice, key, samples, period } = data.addressRows;
  const isSelected = markSlices(data.addressRows, slices);
  const sums = new CostColumns(data.addresses.symbol.length);
  for (let row = 0; row < key.length; row++) {
    sums.samples[key[row]] += isSelected[slice[row]] * samples[row];
    sums.period[key[row]] += isSelected[slice[row]] * period[row];
  }
  return sums;
}

/** Sets element n of `prefixSums` to the cost of the nodes before n. Returns the cost by symbol. */
function sumNodeRows(slices, prefixSums) {
  const { slice, key, samples, period } = data.nodeRows;
  const isSelected = markSlices(data.nodeRows, slices);
  const symbolCosts = new CostColumns(SYMBOL_COUNT);
  const { samples: symbolSamples, period: symbolPeriods } = symbolCosts;
  const { samples: prefixSamples, period: prefixPeriods } = prefixSums;
  let sampleSum = 0;
  let periodSum = 0;
  for (let node = 0, row = 0; node <= NODE_COUNT; node++) {
    prefixSamples[node] = sampleSum;
    prefixPeriods[node] = periodSum;
    for (; row < key.length && key[row] === node; row++) {
      const weight = isSelected[slice[row]];
      sampleSum += weight * samples[row];
      periodSum += weight * period[row];
      symbolSamples[nodeSymbols[node]] += weight * samples[row];
      symbolPeriods[nodeSymbols[node]] += weight * period[row];
    }
  }
  return symbolCosts;
}

class Scope {
  #cache = new Map();

  constructor(eventIndex, tag, timeRange) {
    this.eventIndex = eventIndex;
    this.contextGroup = contextGroupsByTag.get(tag);
    this.contexts = this.contextGroup && new Set(this.contextGroup.contexts);
    this.bins = parseTimeRange(timeRange);
    this.isNarrowed = Boolean(this.contexts || this.bins);
    this.event = { ...data.events[eventIndex] };
    // As with --time, shares are of the range.
    if (this.bins) {
      const periods = data.time.totals[eventIndex].slice(...this.bins);
      this.event.period = periods.reduce((sum, period) => sum + period, 0);
    }
    this.slices = this.#listSlices(data.nodeRows);
    /** A map from symbol to cost. */
    this.selfCosts = sumNodeRows(this.slices, this.prefixSums).buildMap();
    if (data.selectedImages)
      sumNodeRows(this.#listSlices(data.nodeRows, true), this.#inclusivePrefixSums);
  }

  /** Returns the result of `compute`, which is called once for each `name`. */
  getCached(name, compute) {
    if (!this.#cache.has(name)) this.#cache.set(name, compute());
    return this.#cache.get(name);
  }

  hasBin(bin) {
    return !this.bins || (bin >= this.bins[0] && bin < this.bins[1]);
  }

  #listSlices({ event, bin, context, isExcluded }, includesAllImages = false) {
    return [...event.keys()].filter(
      (slice) =>
        event[slice] === this.eventIndex &&
        (includesAllImages || !isExcluded[slice]) &&
        this.hasBin(bin[slice]) &&
        (!this.contexts || this.contexts.has(context[slice])),
    );
  }

  /** The prefix sums of the nodes' self costs. */
  get prefixSums() {
    return prefixSumBuffers[0];
  }

  /** With `image:`, totals and calls still count the samples of callees in any image. */
  get #inclusivePrefixSums() {
    return prefixSumBuffers.at(-1);
  }

  /** A map from symbol to inclusive cost, or null if there are no stacks. */
  get total() {
    if (!data.hasTotals) return null;
    return this.getCached("total", () => sumInclusiveCosts(this.#inclusivePrefixSums));
  }

  /** Returns the inclusive cost of one symbol, which is quicker than `total`. */
  sumTotal(symbol) {
    return sumSymbolSubtrees(this.#inclusivePrefixSums, symbol);
  }

  /** A map from image to cost. */
  get images() {
    return this.getCached("images", () => {
      const costs = Map.groupBy(this.selfCosts.values(), ({ key }) => data.symbols.image[key]);
      return new Map([...costs].map(([key, symbols]) => [key, { key, ...sumCosts(symbols) }]));
    });
  }

  get totalCost() {
    return this.getCached("totalCost", () => sumCosts(this.sumByThread().values()));
  }

  /** The cost of each entry of `data.addresses`, as columns. */
  get addressCosts() {
    return this.getCached("addressCosts", () => sumAddressRows(this.#listSlices(data.addressRows)));
  }

  /** Returns a map from index in `threads` to cost, given the cost of each slice. */
  sumByThread(sliceCosts) {
    const { context, sliceSamples, slicePeriod } = data.nodeRows;
    const { samples, period } = sliceCosts ?? { samples: sliceSamples, period: slicePeriod };
    const sums = new CostColumns(threads.length);
    for (const slice of this.slices) {
      sums.samples[threadByContext[context[slice]]] += samples[slice];
      sums.period[threadByContext[context[slice]]] += period[slice];
    }
    return sums.buildMap();
  }

  /** Returns maps from the callers and the callees of `symbol` to cost. Arcs are not narrowed. */
  sumCalls(symbol) {
    if (!data.arcs) return sumCallCosts(this.#inclusivePrefixSums, symbol);
    const { event, caller, symbol: callee, samples, period } = data.arcs;
    const sumArcs = (matchColumn, keyColumn) => {
      const sums = new CostColumns(SYMBOL_COUNT);
      keyColumn.forEach((key, row) => {
        if (event[row] !== this.eventIndex || matchColumn[row] !== symbol) return;
        sums.samples[key] += samples[row];
        sums.period[key] += period[row];
      });
      return sums.buildMap();
    };
    return [sumArcs(callee, caller), sumArcs(caller, callee)];
  }
}

let latest = null;

/**
 * `tag` is such as "tid:12", and `timeRange` is "START,END". An empty one selects everything.
 * The result is valid until a call with other arguments.
 */
export function getScope(eventIndex, tag = "", timeRange = "") {
  const key = `${eventIndex} ${timeRange} ${tag}`;
  if (latest?.key !== key) latest = { key, scope: new Scope(eventIndex, tag, timeRange) };
  return latest.scope;
}
