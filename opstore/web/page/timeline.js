// A lane for each thread, to scale. Dragging selects a time range, and a label selects its thread.
import { MATCHED_COLOUR } from "./canvas.js";
import { data, getSymbolName } from "./data.js";
import { createElement, renderToggle } from "./dom.js";
import { formatCount, formatPeriod, formatShare, renderSwatch } from "./format.js";
import { formatTimeRange, getBinStart, parseTimeRange } from "./scope.js";
import { getSearch, getSelectionHighlight } from "./search.js";
import { buildUrl, getCurrentScope, state, updateState } from "./state.js";
import { threadByContext, threads } from "./threads.js";

const LANE_HEIGHT = 16;
const DEFAULT_LANE_COUNT = 5;
const MAX_LANE_COUNT = 60;
const MAX_TICK_COUNT = 8;
const MIN_DRAG_PIXELS = 3;
const LANE_COLOURS = { running: "#e8a04c", waiting: "#8a9bb866", matched: MATCHED_COLOUR };

/** Returns the position of the start of `bin`, as a fraction of the axis. */
function getBinFraction(bin) {
  const { start, end, step } = data.time;
  return Math.min((bin * step) / (end - start), 1);
}

/** Returns each thread's period in the selected time range, and the part that is highlighted. */
function sumThreadPeriods(scope, highlight) {
  const { event, bin, context, isExcluded, slicePeriod } = data.nodeRows;
  const sums = threads.map((thread, index) => ({ ...thread, index, period: 0, matched: 0 }));
  event.forEach((eventIndex, slice) => {
    if (eventIndex !== scope.eventIndex || isExcluded[slice] || !scope.hasBin(bin[slice])) return;
    const sum = sums[threadByContext[context[slice]]];
    sum.period += slicePeriod[slice];
    sum.matched += highlight?.sliceCosts.period[slice] ?? 0;
  });
  return sums;
}

/** Returns the lanes, and the number of threads to choose from. A lane's `members` are threads. */
function chooseLanes(scope, highlight) {
  const isOneThread = threads.some(({ tag }) => tag === state.thread);
  const contexts = isOneThread ? null : scope.contexts;
  const candidates = sumThreadPeriods(scope, highlight)
    .filter((thread) => !contexts || thread.contexts.some((context) => contexts.has(context)))
    .sort(
      (left, right) =>
        (right.tag === state.thread) - (left.tag === state.thread) ||
        right.matched - left.matched ||
        right.period - left.period,
    );
  const maxCount = state.allLanes ? MAX_LANE_COUNT : DEFAULT_LANE_COUNT;
  const others = candidates.length > maxCount + 1 ? candidates.splice(maxCount) : [];
  const lanes = candidates
    .sort((left, right) => left.index - right.index)
    .map((thread) => ({ label: thread.label, tag: thread.tag, members: [thread] }));
  if (others.length)
    lanes.push({ label: `${formatCount(others.length)} other threads`, members: others });
  return { lanes, contexts, threadCount: candidates.length + others.length };
}

/** Gives each lane its series by bin, and its periods in the selected range. */
function fillLanes(lanes, contexts, scope, highlight) {
  const { event, bin, context, isWaiting, isExcluded, slicePeriod } = data.nodeRows;
  const laneByThread = [];
  for (const lane of lanes) {
    for (const name of Object.keys(LANE_COLOURS))
      lane[name] = new Float64Array(data.time.count + 1);
    for (const { index } of lane.members) laneByThread[index] = lane;
    Object.assign(lane, { period: 0, matchedPeriod: 0 });
  }
  // Waits are drawn above a clock, which has their unit, though they are another event.
  const isClock = scope.event.unit === "nanoseconds";
  event.forEach((eventIndex, slice) => {
    const lane = laneByThread[threadByContext[context[slice]]];
    if (!lane || isExcluded[slice] || (contexts && !contexts.has(context[slice]))) return;
    const isCurrentEvent = eventIndex === scope.eventIndex;
    if (!isCurrentEvent && !(isClock && isWaiting[slice] && !scope.event.isDuration)) return;
    (isWaiting[slice] ? lane.waiting : lane.running)[bin[slice]] += slicePeriod[slice];
    if (!isCurrentEvent) return;
    const matched = highlight?.sliceCosts.period[slice] ?? 0;
    lane.matched[bin[slice]] += matched;
    if (!scope.hasBin(bin[slice])) return;
    lane.period += slicePeriod[slice];
    lane.matchedPeriod += matched;
  });
}

function findPeakPeriod(lane) {
  let peak = 0;
  for (let bin = 0; bin < data.time.count; bin++)
    peak = Math.max(peak, lane.running[bin] + lane.waiting[bin]);
  return peak;
}

function paintLane(canvas, lane, fullScalePeriod, width) {
  const height = Math.round(LANE_HEIGHT * devicePixelRatio);
  Object.assign(canvas, { width: width * devicePixelRatio, height });
  const context = canvas.getContext("2d");
  const getHeight = (period) => period && Math.max((period / fullScalePeriod) * height, 1);
  for (const [name, colour] of Object.entries(LANE_COLOURS)) {
    context.fillStyle = colour;
    for (let bin = 0; bin < data.time.count; bin++) {
      if (!lane[name][bin]) continue;
      const left = Math.round(getBinFraction(bin) * canvas.width);
      const right = Math.round(getBinFraction(bin + 1) * canvas.width);
      const bottom = height - (name === "waiting" ? getHeight(lane.running[bin]) : 0);
      context.fillRect(left, bottom, Math.max(right - left, 1), -getHeight(lane[name][bin]));
    }
  }
}

function renderLaneLabel(lane, highlight) {
  const isSelected = lane.tag === state.thread;
  const href = buildUrl({ thread: isSelected ? "" : lane.tag });
  return createElement(
    isSelected ? "div.lane.chosen" : "div.lane",
    { title: `${lane.label}: ${formatPeriod(lane.period)}` },
    createElement(lane.tag ? "a" : "span.quiet", lane.tag && { href }, lane.label),
    highlight && createElement("span.matched", null, formatShare(lane.matchedPeriod)),
    createElement("span.quiet", null, formatShare(lane.period)),
  );
}

function renderTicks() {
  const [start, end] = [getBinStart(0), getBinStart(data.time.count)];
  const magnitude = 10 ** Math.floor(Math.log10((end - start) / MAX_TICK_COUNT));
  const spacing =
    magnitude *
    [1, 2, 5, 10].find((step) => (end - start) / (step * magnitude) <= MAX_TICK_COUNT + 1);
  const ticks = [];
  for (let index = Math.ceil(start / spacing); index * spacing < end; index++) {
    const style = { left: `${(100 * (index * spacing - start)) / (end - start)}%` };
    ticks.push(createElement("span", { style }, `${Number((index * spacing).toPrecision(12))} s`));
  }
  return createElement("div.ticks.quiet", null, ticks);
}

function renderTracks(canvases, selectedBins) {
  const brush = createElement("div.brush", { hidden: true });
  const tracks = createElement("div", { id: "tracks" }, canvases, brush);
  const showBrush = (bins) => {
    const [left, right] = bins.map(getBinFraction);
    Object.assign(brush.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
    brush.hidden = false;
  };
  const getDraggedBins = (...positions) => {
    const { left, width } = tracks.getBoundingClientRect();
    const { start, end, step, count } = data.time;
    const bins = positions.map((x) => (((x - left) / width) * (end - start)) / step);
    const firstBin = Math.min(Math.max(Math.floor(Math.min(...bins)), 0), count - 1);
    return [firstBin, Math.min(Math.max(Math.ceil(Math.max(...bins)), firstBin + 1), count)];
  };
  tracks.onpointerdown = ({ clientX: startX, pointerId, button }) => {
    if (button) return;
    tracks.setPointerCapture(pointerId);
    const isDrag = (x) => Math.abs(x - startX) >= MIN_DRAG_PIXELS;
    tracks.onpointermove = ({ clientX: x }) => {
      if (isDrag(x)) showBrush(getDraggedBins(startX, x));
    };
    tracks.onpointerup = ({ clientX: x }) =>
      updateState({ time: isDrag(x) ? formatTimeRange(getDraggedBins(startX, x)) : "" });
    tracks.onlostpointercapture = () =>
      Object.assign(tracks, { onpointermove: null, onpointerup: null });
  };
  if (selectedBins) showBrush(selectedBins);
  return tracks;
}

function renderRangeInput(selectedBins) {
  const wholeRange = formatTimeRange([0, data.time.count]);
  const input = createElement("input", {
    id: "time",
    value: selectedBins ? formatTimeRange(selectedBins) : "",
    placeholder: "drag, or START,END",
    oninput: () => input.setCustomValidity(""),
    onchange() {
      const bins = parseTimeRange(input.value);
      // Rendering removes the input, which must not happen within its own blur event.
      if (bins || !input.value.trim())
        setTimeout(() => updateState({ time: bins ? formatTimeRange(bins) : "" }));
      else {
        input.setCustomValidity(`Give START,END in seconds, within ${wholeRange}.`);
        input.reportValidity();
      }
    },
  });
  return createElement("label", null, createElement("code", null, "--time "), input);
}

function describeAxis(lanes) {
  const { step, count, isCoarsened, isOneRecording } = data.time;
  const hasUntimed = lanes.some((lane) => lane.running[count] + lane.waiting[count]);
  return [
    `${step < 1e9 ? `${step / 1e6} ms` : `${step / 1e9} s`} a bar`,
    isCoarsened && "coarser than stored",
    !isOneRecording && "from the start of each session",
    hasUntimed && "samples with no time are not drawn, and are in no range",
  ]
    .filter(Boolean)
    .join(", ");
}

export function renderTimeline() {
  if (!data.time.count) return null;
  const [scope, search] = [getCurrentScope(), getSearch()];
  const highlight = search ?? getSelectionHighlight();
  const { lanes, contexts, threadCount } = chooseLanes(scope, highlight);
  fillLanes(lanes, contexts, scope, highlight);
  // A full bar is one busy CPU, or the highest bar. A sum of threads has its own scale.
  const minScale = scope.event.unit === "nanoseconds" ? data.time.step : 1;
  const threadScale = Math.max(minScale, ...lanes.filter(({ tag }) => tag).map(findPeakPeriod));
  const canvases = lanes.map(() => createElement("canvas"));
  const tracks = renderTracks(canvases, scope.bins);
  // clientWidth is valid only once the element is attached, which precedes this microtask.
  queueMicrotask(() => {
    const width = tracks.clientWidth;
    for (const [index, lane] of lanes.entries())
      paintLane(canvases[index], lane, Math.max(threadScale, findPeakPeriod(lane)), width);
  });
  const hasSeries = (name) => lanes.some((lane) => lane[name].some(Boolean));
  return [
    createElement("div.toolbar", null, [
      renderRangeInput(scope.bins),
      scope.bins &&
        createElement("a", { id: "all-time", href: buildUrl({ time: "" }) }, "✕ All time"),
      threadCount > DEFAULT_LANE_COUNT + 1 &&
        renderToggle("lanes", "More threads", Boolean(state.allLanes), () =>
          updateState({ allLanes: 1 - state.allLanes }),
        ),
      createElement("span.quiet", null, describeAxis(lanes)),
      createElement("span.legend", null, [
        hasSeries("running") &&
          renderSwatch(LANE_COLOURS.running, scope.event.isDuration ? "on CPU" : scope.event.name),
        hasSeries("waiting") && renderSwatch(LANE_COLOURS.waiting, "off CPU"),
        highlight &&
          renderSwatch(LANE_COLOURS.matched, search?.pattern ?? getSymbolName(state.symbol)),
      ]),
    ]),
    createElement("div.lanes", null, [
      createElement("div"),
      renderTicks(),
      createElement(
        "div",
        null,
        lanes.map((lane) => renderLaneLabel(lane, highlight)),
      ),
      tracks,
    ]),
  ];
}
