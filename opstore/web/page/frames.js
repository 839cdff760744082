// The frames to draw for one zoom of the flame graph. This is the only place that prunes stacks.

import { compareByPeriodDescending } from "./data.js";
import {
  CostColumns,
  NODE_COUNT,
  nodeParents,
  nodeSymbols,
  SYMBOL_COUNT,
  subtreeEnds,
} from "./stacks.js";

// Only the current scope's inverted tree is in use, so each one reuses these.
const [leafNodes, leafCursors, oldLeaves, callerNodes, callerSymbols] = Array.from(
  { length: 5 },
  () => new Int32Array(NODE_COUNT),
);
// By symbol. The extra one is that of the stacks that have ended.
const callerOffsets = new Int32Array(SYMBOL_COUNT + 1);
const { samples: sampleSums, period: periodSums } = new CostColumns(SYMBOL_COUNT + 1);

const hasCost = ({ samples, period }) => samples > 0 || period > 0;

class Frame {
  children = null;

  constructor(symbol, start, end, samples, period) {
    this.symbol = symbol;
    this.start = start;
    this.end = end;
    this.samples = samples;
    this.period = period;
  }
}

/** A frame is a range of nodes: its own, then those of its descendants. */
class TopDownTree {
  constructor({ samples, period }) {
    Object.assign(this, { samples, period });
    this.root = this.#createFrame(-1, 0, NODE_COUNT);
  }

  #createFrame(symbol, start, end) {
    const { samples, period } = this;
    return new Frame(
      symbol,
      start,
      end,
      samples[end] - samples[start],
      period[end] - period[start],
    );
  }

  listChildren(frame) {
    const children = [];
    const firstChild = frame === this.root ? 0 : frame.start + 1;
    for (let node = firstChild; node < frame.end; node = subtreeEnds[node]) {
      const child = this.#createFrame(nodeSymbols[node], node, subtreeEnds[node]);
      if (hasCost(child)) children.push(child);
    }
    return children.sort(compareByPeriodDescending);
  }

  /** The descendants of a matching node match too, so each subtree is added whole. */
  sumMatchedPeriod({ start, end }, isNodeMatch) {
    const frameMatches = isNodeMatch.subarray(0, end);
    let sum = 0;
    for (let node = frameMatches.indexOf(1, start); node >= 0;) {
      sum += this.period[subtreeEnds[node]] - this.period[node];
      node = frameMatches.indexOf(1, subtreeEnds[node]);
    }
    return sum;
  }
}

// Each long loop ends a function of its own. V8 compiles a loop while it first runs, and would
// deoptimize on every call in code after the loop, for which it has no type feedback yet.

/** Moves each cursor to its caller, and sets `callerSymbols`: `SYMBOL_COUNT` past a root. */
function advanceCursors(start, end, isRoot) {
  for (let index = start; index < end; index++) {
    const parent = nodeParents[leafCursors[index]];
    const caller = isRoot ? leafCursors[index] : parent;
    oldLeaves[index] = leafNodes[index];
    callerNodes[index] = caller;
    callerSymbols[index] = caller < 0 ? SYMBOL_COUNT : nodeSymbols[caller];
  }
}

/** Adds the leaves to `callerOffsets` and the sums by caller. Returns the symbols that have any. */
function countCallers(start, end, samples, period) {
  const symbols = [];
  for (let index = start; index < end; index++) {
    const leaf = leafNodes[index];
    const symbol = callerSymbols[index];
    if (!callerOffsets[symbol]++) symbols.push(symbol);
    sampleSums[symbol] += samples[leaf + 1] - samples[leaf];
    periodSums[symbol] += period[leaf + 1] - period[leaf];
  }
  return symbols;
}

/** Sorts the leaves by caller, given the first index of each in `callerOffsets`. */
function scatterLeaves(start, end) {
  for (let index = start; index < end; index++) {
    const newIndex = callerOffsets[callerSymbols[index]]++;
    leafNodes[newIndex] = oldLeaves[index];
    leafCursors[newIndex] = callerNodes[index];
  }
}

function resetCallers(symbols) {
  for (const symbol of symbols) callerOffsets[symbol] = sampleSums[symbol] = periodSums[symbol] = 0;
}

/** Fills `leafNodes` with the sampled nodes, and returns their number. */
function collectLeaves(samples, period) {
  let leafCount = 0;
  for (let node = 0; node < NODE_COUNT; node++) {
    if (period[node + 1] > period[node] || samples[node + 1] > samples[node])
      leafNodes[leafCount++] = node;
  }
  return leafCount;
}

/**
 * A frame is a range of `leafNodes`, the sampled nodes. Listing its children moves each leaf's cursor
 * to the next caller, and sorts the range by that caller's symbol, so only drawn frames cost time.
 */
class InvertedTree {
  constructor({ samples, period }) {
    const leafCount = collectLeaves(samples, period);
    leafCursors.set(leafNodes.subarray(0, leafCount));
    Object.assign(this, { samples, period });
    this.root = new Frame(-1, 0, leafCount, samples[NODE_COUNT], period[NODE_COUNT]);
  }

  listChildren(frame) {
    frame.children ??= this.#partitionLeaves(frame);
    return frame.children;
  }

  #partitionLeaves(frame) {
    advanceCursors(frame.start, frame.end, frame === this.root);
    const symbols = countCallers(frame.start, frame.end, this.samples, this.period);
    let end = frame.start;
    const children = symbols.map((symbol) => {
      const start = end;
      end += callerOffsets[symbol];
      callerOffsets[symbol] = start;
      return new Frame(symbol, start, end, sampleSums[symbol], periodSums[symbol]);
    });
    scatterLeaves(frame.start, frame.end);
    resetCallers(symbols);
    return children.filter(({ symbol }) => symbol < SYMBOL_COUNT).sort(compareByPeriodDescending);
  }

  sumMatchedPeriod({ start, end }, isNodeMatch) {
    let sum = 0;
    for (let index = start; index < end; index++) {
      const leaf = leafNodes[index];
      if (isNodeMatch[leaf]) sum += this.period[leaf + 1] - this.period[leaf];
    }
    return sum;
  }
}

/**
 * Returns the columns that `renderFlameCanvas` draws, for the frame at `zoomPath`, a list of
 * symbols. Siblings under 1 / `columnCount` of it become one frame with symbol -1, whose `matched`
 * is the period of its stacks that `search` matches. `zoomCost` has the same for the zoomed frame.
 */
export function buildFlameGraph(scope, isInverted, zoomPath, columnCount, search) {
  const Tree = isInverted ? InvertedTree : TopDownTree;
  const tree = scope.getCached(Tree, () => new Tree(scope.prefixSums));
  const graph = { parent: [], symbol: [], start: [], samples: [], period: [], matched: [] };
  const sumMatched = (frame) => (search ? tree.sumMatchedPeriod(frame, search.isNodeMatch) : 0);

  function addFrame(parent, frame, start, matched = 0) {
    graph.parent.push(parent.index);
    graph.symbol.push(frame.symbol);
    graph.start.push(start);
    graph.samples.push(frame.samples);
    graph.period.push(frame.period);
    graph.matched.push(matched);
    const isBeneathMatch = parent.isBeneathMatch || search?.isMatch[frame.symbol];
    return { frame, index: graph.parent.length - 1, start, isBeneathMatch };
  }

  function addChildren(parent, minPeriod, minCount = 0) {
    const [added, rest] = [[], new Frame(-1, 0, 0, 0, 0)];
    let [start, matched] = [parent.start, 0];
    for (const child of tree.listChildren(parent.frame)) {
      if (child.period >= minPeriod || added.length < minCount) {
        added.push(addFrame(parent, child, start));
        start += child.period;
        continue;
      }
      rest.samples += child.samples;
      rest.period += child.period;
      if (!parent.isBeneathMatch) matched += sumMatched(child);
    }
    if (rest.period) addFrame(parent, rest, start, matched);
    return added;
  }

  let zoomed = { frame: tree.root, index: -1, start: 0 };
  for (const symbol of zoomPath) {
    if (!tree.listChildren(zoomed.frame).some((child) => child.symbol === symbol)) break;
    // All siblings are kept, so that the arrow keys reach them.
    zoomed = addChildren(zoomed, 0).find(({ frame }) => frame.symbol === symbol);
  }
  const minPeriod = Math.max(zoomed.frame.period / columnCount, 1);
  const pending = addChildren(zoomed, minPeriod, 1);
  while (pending.length) pending.push(...addChildren(pending.pop(), minPeriod));
  const { samples, period } = zoomed.frame;
  graph.zoomCost = { samples, period, matched: sumMatched(zoomed.frame) };
  return graph;
}
