// Processes, threads and commands. Each is identified by the tag that selects it in a command.
import { data } from "./data.js";

const NO_ID = -1;
const UNKNOWN_COMMAND = "[unknown]";

/** Returns the busiest first. An event counts by shares, since periods have different units. */
function rankContexts() {
  const contexts = data.contexts.map((context, index) => ({ ...context, index, weight: 0 }));
  const { event, context, isExcluded, slicePeriod } = data.nodeRows;
  context.forEach((index, slice) => {
    if (isExcluded[slice]) return;
    contexts[index].isSampled = true;
    contexts[index].weight += slicePeriod[slice] / (data.events[event[slice]].period || 1);
  });
  return contexts.filter(({ isSampled }) => isSampled).sort(compareByWeightDescending);
}

const compareByWeightDescending = (left, right) => right.weight - left.weight;
const rankedContexts = rankContexts();

function groupContexts(getTag, getLabel) {
  return [...Map.groupBy(rankedContexts, getTag)]
    .filter(([tag]) => tag)
    .map(([tag, contexts]) => ({
      tag,
      label: getLabel(contexts),
      contexts: contexts.map(({ index }) => index),
      weight: contexts.reduce((sum, { weight }) => sum + weight, 0),
    }))
    .sort(compareByWeightDescending);
}

const getCommandTag = ({ comm }) => `comm:${comm}`;

/** Where the input has no thread ids, a process or else a command stands for its threads. */
export const threads = groupContexts(
  (context) => {
    if (context.tid !== NO_ID) return `tid:${context.tid}`;
    return context.pid === NO_ID ? getCommandTag(context) : `pid:${context.pid}`;
  },
  ([{ comm, pid, tid }]) => {
    const id = tid === NO_ID ? pid : tid;
    return `${comm || UNKNOWN_COMMAND}${id === NO_ID ? "" : ` ${id}`}`;
  },
);

/** A process has the name of its main thread, or none if that was not sampled. */
export const processes = groupContexts(
  ({ pid }) => pid !== NO_ID && `pid:${pid}`,
  (contexts) => {
    const mainThread = contexts.find(({ pid, tid }) => tid === pid || tid === NO_ID);
    return `${mainThread?.comm || "process"} (${contexts[0].pid})`;
  },
);

export const commands = groupContexts(getCommandTag, ([{ comm }]) => comm || UNKNOWN_COMMAND);

export const contextGroupsByTag = new Map(
  [...threads, ...processes, ...commands].map((group) => [group.tag, group]),
);

/** The index in `threads` of each context. */
export const threadByContext = new Int32Array(data.contexts.length);
threads.forEach(({ contexts }, thread) => {
  for (const context of contexts) threadByContext[context] = thread;
});
