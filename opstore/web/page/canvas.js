// Draws a flame graph, and handles its mouse and keyboard events.
import { createElement, getElement, setChildren } from "./dom.js";
import { createLabeler, createTextMeasurer } from "./labels.js";
import { getZoomChanges, getZoomPath, updateState } from "./state.js";

export const MATCHED_COLOUR = "#d966c6";
const ROW_HEIGHT = 19;
const FONT = "11px ui-monospace, Menlo, Consolas, monospace";
const MIN_BOX_WIDTH = 1.2;
const MIN_LABELED_WIDTH = 30;
const MAX_ROWS = 400;
const FADED_COLOUR = "#8a93a244";
const TEXT_COLOUR = "#16181d";

/** Adds each frame's depth, and its children from left to right. Root frames have parent -1. */
function linkFrames(graph) {
  if (graph.depth) return;
  graph.depth = [];
  for (const parent of graph.parent) graph.depth.push(parent < 0 ? 0 : graph.depth[parent] + 1);
  const frames = [...graph.parent.keys()].sort(
    (left, right) => graph.start[left] - graph.start[right],
  );
  graph.children = Map.groupBy(frames, (frame) => graph.parent[frame]);
  graph.totalPeriod = (graph.children.get(-1) ?? []).reduce(
    (sum, index) => sum + graph.period[index],
    0,
  );
}

/** Returns the deepest frame that exists on `path`, a list of symbols, or -1. */
function findFrameByPath(graph, path) {
  let frame = -1;
  for (const symbol of path) {
    const child = graph.children.get(frame)?.find((index) => graph.symbol[index] === symbol);
    if (child === undefined) break;
    frame = child;
  }
  return frame;
}

function getFramePath(graph, frame) {
  const path = [];
  for (let index = frame; index >= 0; index = graph.parent[index]) path.push(graph.symbol[index]);
  return path.reverse();
}

/** Returns the boxes to draw: up to three ancestors of `zoom`, then its subtree. */
function layoutBoxes(graph, zoom, width) {
  const boxes = [];
  for (let index = zoom; index >= 0 && boxes.length < 4; index = graph.parent[index]) {
    boxes.unshift({ frame: index, x: 0, width, isAncestor: index !== zoom });
  }
  for (const [row, box] of boxes.entries()) box.row = row;
  const [left, scale] = [graph.start[zoom] ?? 0, width / (graph.period[zoom] ?? graph.totalPeriod)];
  const pending = [[zoom, boxes.length]];
  while (pending.length) {
    const [parent, row] = pending.pop();
    for (const frame of graph.children.get(parent) ?? []) {
      const box = {
        frame,
        row,
        x: (graph.start[frame] - left) * scale,
        width: graph.period[frame] * scale,
      };
      if (row >= MAX_ROWS) break;
      if (box.width < MIN_BOX_WIDTH && !graph.matched) {
        // Siblings are sorted by descending width, so the remaining ones are also too narrow.
        const lastSibling = graph.children.get(parent).at(-1);
        const end = (graph.start[lastSibling] + graph.period[lastSibling] - left) * scale;
        if (end - box.x >= MIN_BOX_WIDTH) boxes.push({ row, x: box.x, width: end - box.x });
        break;
      }
      boxes.push(box);
      pending.push([frame, row + 1]);
    }
  }
  return boxes;
}

function createHatchPattern(context) {
  const tile = createElement("canvas", { width: 4, height: 4 });
  const tileContext = tile.getContext("2d");
  tileContext.fillStyle = FADED_COLOUR;
  tileContext.fillRect(0, 0, 4, 4);
  tileContext.fillStyle = "#8888";
  for (let index = 0; index < 4; index++) tileContext.fillRect(index, 3 - index, 1, 1);
  return context.createPattern(tile, "repeat");
}

function paintBoxes(canvas, graph, boxes, frameStyle, width) {
  const height = ROW_HEIGHT * (boxes.reduce((maximum, box) => Math.max(maximum, box.row), 0) + 1);
  const pixelRatio = Math.min(devicePixelRatio, 2);
  Object.assign(canvas, { width: width * pixelRatio, height: height * pixelRatio });
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(pixelRatio, pixelRatio);
  Object.assign(context, { font: FONT, strokeStyle: getComputedStyle(canvas).color, lineWidth: 2 });
  const prunedPattern = createHatchPattern(context);
  const labeledNames = boxes
    .filter((box) => box.width >= MIN_LABELED_WIDTH && graph.symbol[box.frame] >= 0)
    .map((box) => frameStyle.getName(graph.symbol[box.frame]));
  const fitLabel = createLabeler(labeledNames, createTextMeasurer(FONT));
  for (const { frame, row, x, width: boxWidth, isAncestor } of boxes) {
    const [symbol, y] = [graph.symbol[frame] ?? -1, row * ROW_HEIGHT];
    const isFaded = symbol >= 0 && (isAncestor || frameStyle.isFaded(symbol));
    if (symbol < 0) context.fillStyle = prunedPattern;
    else context.fillStyle = isFaded ? FADED_COLOUR : frameStyle.getColour(frame);
    context.fillRect(x, y, boxWidth > 2 ? boxWidth - 0.75 : boxWidth, ROW_HEIGHT - 1);
    if (graph.matched?.[frame]) {
      context.fillStyle = MATCHED_COLOUR;
      context.fillRect(
        x,
        y,
        (boxWidth * graph.matched[frame]) / graph.period[frame],
        ROW_HEIGHT - 1,
      );
    }
    if (symbol < 0) continue;
    if (frameStyle.isSelected(symbol) && boxWidth > 3)
      context.strokeRect(x + 1, y + 1, boxWidth - 2.75, ROW_HEIGHT - 3);
    if (boxWidth < MIN_LABELED_WIDTH) continue;
    context.fillStyle = isFaded ? context.strokeStyle : TEXT_COLOUR;
    context.fillText(fitLabel(frameStyle.getName(symbol), boxWidth - 8), x + 4, y + 13);
  }
}

function showTooltip(lines, x, y) {
  const tooltip = getElement("tip");
  setChildren(
    tooltip,
    lines.map((line) => createElement("div", null, line)),
  );
  tooltip.hidden = false;
  tooltip.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${y + tooltip.offsetHeight + 60 > innerHeight ? y - tooltip.offsetHeight - 24 : y + 16}px`;
}

function findAdjacentFrame(graph, frame, key) {
  const listUnprunedChildren = (parent) =>
    (graph.children.get(parent) ?? []).filter((index) => graph.symbol[index] >= 0);
  const siblings = listUnprunedChildren(graph.parent[frame]);
  return {
    ArrowUp: graph.parent[frame],
    ArrowDown: listUnprunedChildren(frame)[0],
    ArrowLeft: siblings[siblings.indexOf(frame) - 1],
    ArrowRight: siblings[siblings.indexOf(frame) + 1],
  }[key];
}

/**
 * Returns an interactive canvas of `graph`. In `frameStyle`, getName, isSelected and isFaded take
 * a symbol id; getColour, describeFrame and selectFrame take a frame index. A graph with the
 * column `matched` is already pruned for this zoom, and that part of each period is highlighted.
 */
export function renderFlameCanvas(graph, frameStyle) {
  linkFrames(graph);
  const zoom = findFrameByPath(graph, getZoomPath());
  const canvas = createElement("canvas", {
    id: "graph",
    tabIndex: 0,
    ariaLabel: "Flame graph. Arrow keys zoom.",
  });
  let boxes = [];
  const findFrameAt = ({ offsetX: x, offsetY: y }) =>
    boxes.find(
      (box) => box.row === Math.floor(y / ROW_HEIGHT) && x >= box.x && x < box.x + box.width,
    )?.frame;
  const zoomToFrame = (frame) =>
    updateState({
      ...getZoomChanges(getFramePath(graph, frame)),
      ...(frame >= 0 && frameStyle.selectFrame(frame)),
    });
  canvas.onmouseleave = () => Object.assign(getElement("tip"), { hidden: true });
  canvas.onmousemove = (event) => {
    const frame = findFrameAt(event);
    if (frame === undefined) canvas.onmouseleave();
    else showTooltip(frameStyle.describeFrame(frame), event.clientX, event.clientY);
  };
  canvas.onclick = (event) => {
    const frame = findFrameAt(event);
    if (graph.symbol[frame] >= 0) zoomToFrame(frame);
  };
  canvas.onkeydown = (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey) return;
    event.preventDefault();
    const frame = findAdjacentFrame(graph, zoom, event.key);
    if (frame !== undefined) zoomToFrame(frame);
  };
  // clientWidth is valid only once the canvas is attached, which precedes this microtask.
  queueMicrotask(() => {
    boxes = layoutBoxes(graph, zoom, canvas.clientWidth);
    paintBoxes(canvas, graph, boxes, frameStyle, canvas.clientWidth);
  });
  return createElement("div.graph", null, canvas);
}
