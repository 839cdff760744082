// The flame graph, with its search and the selected symbol's calls.
import { renderCallsPanel } from "./calls.js";
import { MATCHED_COLOUR, renderFlameCanvas } from "./canvas.js";
import { data, getImageName, getSymbolName } from "./data.js";
import { createElement, renderNote, renderToggle } from "./dom.js";
import { formatCost, formatPercent, renderSwatch } from "./format.js";
import { buildFlameGraph } from "./frames.js";
import { getSearch, isSymbolMatch } from "./search.js";
import { getCurrentScope, getZoomChanges, getZoomPath, state, updateState } from "./state.js";

export const PRUNED_NAME = "Pruned: frames too narrow to draw";
const MIN_FRAME_PIXELS = 1.5;

function getKindColour(kind, shade = 0) {
  const [hue, saturation, lightness] = data.colours[kind];
  return `hsl(${hue + shade} ${saturation}% ${lightness + shade}%)`;
}

export const renderGraphButtons = () => [
  renderToggle("inverted", "Inverted", Boolean(state.inverted), () =>
    updateState({ inverted: 1 - state.inverted, zoom: "", diffZoom: "" }),
  ),
  createElement(
    "button",
    {
      id: "reset",
      disabled: !getZoomPath().length,
      onclick: () => updateState(getZoomChanges([])),
    },
    "Reset zoom",
  ),
];

export const renderPrunedLegend = () =>
  createElement("span.key", null, createElement("i.hatched"), "pruned");

export function renderFlameView() {
  const [scope, search] = [getCurrentScope(), getSearch()];
  const columnCount = innerWidth / MIN_FRAME_PIXELS;
  const graph = buildFlameGraph(scope, state.inverted, getZoomPath(), columnCount, search);
  const { zoomCost } = graph;
  const formatFrameCost = (frame) =>
    formatCost({ samples: graph.samples[frame], period: graph.period[frame] });
  const frameStyle = {
    getName: getSymbolName,
    isSelected: (symbol) => symbol === state.symbol,
    isFaded: (symbol) => !isSymbolMatch(symbol),
    getColour: (index) =>
      search
        ? MATCHED_COLOUR
        : getKindColour(
            data.symbols.kind[graph.symbol[index]],
            ((graph.symbol[index] * 7) % 11) - 5,
          ),
    selectFrame(frame) {
      const symbol = graph.symbol[frame];
      return { symbol: data.imageFrames.includes(symbol) ? -1 : symbol };
    },
    describeFrame(frame) {
      const symbol = graph.symbol[frame];
      if (symbol < 0) {
        const matched = graph.matched[frame];
        const share = matched
          ? [`${formatPercent(matched, graph.period[frame])} of this matches`]
          : [];
        return [PRUNED_NAME, formatFrameCost(frame), ...share];
      }
      return [
        getSymbolName(symbol),
        formatFrameCost(frame),
        `${getImageName(symbol)} · ${data.symbols.kind[symbol]}`,
      ];
    },
  };
  const kinds = Object.keys(data.colours).filter((kind) => data.symbols.kind.includes(kind));
  return [
    createElement("div.toolbar", null, [
      renderGraphButtons(),
      createElement("span.quiet", { id: "shown" }, formatCost(zoomCost)),
      search &&
        !search.error &&
        state.zoom &&
        createElement(
          "strong",
          { id: "matched-in-zoom" },
          `Matched: ${formatPercent(zoomCost.matched, zoomCost.period)} of this frame`,
        ),
      createElement(
        "span.legend",
        null,
        search
          ? renderSwatch(MATCHED_COLOUR, "matched")
          : kinds.map((kind) => renderSwatch(getKindColour(kind), kind)),
        renderPrunedLegend(),
      ),
    ]),
    graph.parent.length ? renderFlameCanvas(graph, frameStyle) : renderNote("No samples."),
    renderCallsPanel(),
  ];
}
