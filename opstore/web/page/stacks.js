// The whole tree of functions. Nodes are numbered in preorder, so a subtree is a range of nodes,
// and its cost is the difference of two prefix sums of the self costs.
import { data } from "./data.js";

export const nodeSymbols = data.tree.symbol;
export const NODE_COUNT = nodeSymbols.length;
export const SYMBOL_COUNT = data.symbols.name.length;
/** -1 for a root. */
export const nodeParents = new Int32Array(NODE_COUNT);
/** The first node after each node's subtree. */
export const subtreeEnds = new Int32Array(NODE_COUNT).fill(NODE_COUNT);

function linkNodes(ascents) {
  for (let node = 0; node < NODE_COUNT; node++) {
    let parent = node - 1;
    for (let level = ascents[node]; level > 0; level--) {
      subtreeEnds[parent] = node;
      parent = nodeParents[parent];
    }
    nodeParents[node] = parent;
  }
}

linkNodes(data.tree.ascent);

/** Marks the nodes whose stacks contain a symbol that `isMatch` marks. */
export function markMatchingStacks(isMatch) {
  const isMarked = new Uint8Array(NODE_COUNT);
  for (let node = 0; node < NODE_COUNT;) {
    if (isMatch[nodeSymbols[node]]) {
      isMarked.fill(1, node, subtreeEnds[node]);
      node = subtreeEnds[node];
    } else node++;
  }
  return isMarked;
}

/** Columns of samples and period, indexed by a node, a symbol or an address. */
export class CostColumns {
  constructor(length) {
    this.samples = new Float64Array(length);
    this.period = new Float64Array(length);
  }

  /** Returns a map from each index that has a cost to `{ key, samples, period }`. */
  buildMap() {
    const { samples, period } = this;
    const costs = new Map();
    for (let key = 0; key < period.length; key++) {
      if (samples[key] || period[key])
        costs.set(key, { key, samples: samples[key], period: period[key] });
    }
    return costs;
  }
}

/** Sums subtrees by symbol. A subtree within another of the same symbol is not counted again. */
class SubtreeSums extends CostColumns {
  constructor(prefixSums) {
    super(SYMBOL_COUNT);
    this.prefixSums = prefixSums;
    this.countedEnds = new Int32Array(SYMBOL_COUNT);
  }

  /** Must be called in preorder. */
  addSubtree(symbol, node) {
    if (node < this.countedEnds[symbol]) return;
    const end = subtreeEnds[node];
    this.countedEnds[symbol] = end;
    this.samples[symbol] += this.prefixSums.samples[end] - this.prefixSums.samples[node];
    this.period[symbol] += this.prefixSums.period[end] - this.prefixSums.period[node];
  }
}

/** Returns a map from each symbol to the cost of the stacks that contain it. */
export function sumInclusiveCosts(prefixSums) {
  const sums = new SubtreeSums(prefixSums);
  for (let node = 0; node < NODE_COUNT; node++) sums.addSubtree(nodeSymbols[node], node);
  return sums.buildMap();
}

/** Returns the cost of the stacks that contain `symbol`. */
export function sumSymbolSubtrees({ samples, period }, symbol) {
  const cost = { samples: 0, period: 0 };
  for (let node = nodeSymbols.indexOf(symbol); node >= 0;) {
    const end = subtreeEnds[node];
    cost.samples += samples[end] - samples[node];
    cost.period += period[end] - period[node];
    node = nodeSymbols.indexOf(symbol, end);
  }
  return cost;
}

/** Returns maps from the callers of `symbol`, and from its callees, to the cost of those calls. */
export function sumCallCosts(prefixSums, symbol) {
  const [callers, callees] = [new SubtreeSums(prefixSums), new SubtreeSums(prefixSums)];
  const callNodes = [];
  for (
    let node = nodeSymbols.indexOf(symbol);
    node >= 0;
    node = nodeSymbols.indexOf(symbol, node + 1)
  ) {
    if (nodeParents[node] >= 0) callers.addSubtree(nodeSymbols[nodeParents[node]], node);
    for (let child = node + 1; child < subtreeEnds[node]; child = subtreeEnds[child])
      callNodes.push(child);
  }
  // With recursion, the children of an inner node precede later children of an outer one.
  for (const node of Int32Array.from(callNodes).sort()) callees.addSubtree(nodeSymbols[node], node);
  return [callers.buildMap(), callees.buildMap()];
}
