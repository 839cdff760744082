// Formatting of numbers and names, shared by all views.
import { getImageName, getSymbolName } from "./data.js";
import { createElement } from "./dom.js";
import { buildUrl, getCurrentScope } from "./state.js";
import { threads } from "./threads.js";

const INTEGER_FORMAT = new Intl.NumberFormat("en-US", {
  maximumFractionDigits: 0,
  roundingMode: "halfEven",
});

/** As `toFixed`, but an exact tie goes to the even digit, as it does in Python. */
export function formatFixed(value, digits) {
  const isTie = Math.abs(value * 2 ** (digits + 1)) % 2 === 1;
  const scale = 10 ** digits;
  return (isTie ? (2 * Math.round((value * scale) / 2)) / scale : value).toFixed(digits);
}

export const formatCount = (value) => INTEGER_FORMAT.format(value);
// The commands round a percentage to six digits before they print it.
export const formatPercent = (part, total) =>
  `${formatFixed(Number(formatFixed((100 * part) / (total || 1), 6)), 2)}%`;
export const formatSignedPercent = (value) => `${value >= 0 ? "+" : ""}${formatFixed(value, 1)}%`;
export const getBaseName = (path) => path.slice(path.lastIndexOf("/") + 1);

/** As in the commands, a share is of the event's total in the selected sessions and time. */
export const formatShare = (period) => formatPercent(period, getCurrentScope().event.period);

export function formatPeriod(period) {
  const { unit } = getCurrentScope().event;
  if (unit !== "nanoseconds") return formatCount(period) + (unit === "count" ? "" : ` ${unit}`);
  return period >= 1e9 ? `${formatFixed(period / 1e9, 2)} s` : `${formatFixed(period / 1e6, 1)} ms`;
}

/** Whether the event's samples are waits of any length, so that their count measures no cost. */
export const isDurationEvent = () => getCurrentScope().event.isDuration;
export const getAmountHeading = () => (isDurationEvent() ? "#Duration" : "#Samples");

export function formatCost(cost) {
  const samples = isDurationEvent() ? "" : `${formatCount(cost.samples)} samples · `;
  return `${formatShare(cost.period)} · ${samples}${formatPeriod(cost.period)}`;
}

/** Returns two cells: the share, with a bar scaled to `fullScalePeriod`, and the samples or time. */
export function renderCostCells(cost, fullScalePeriod = getCurrentScope().totalCost.period) {
  if (!cost) return [createElement("td.number"), createElement("td.number")];
  const style = { "--part": formatPercent(cost.period, fullScalePeriod) };
  const amount = isDurationEvent() ? formatPeriod(cost.period) : formatCount(cost.samples);
  return [
    createElement(
      "td.number.bar",
      { style, title: formatPeriod(cost.period) },
      formatShare(cost.period),
    ),
    createElement("td.number.quiet", null, amount),
  ];
}

export const renderNameCell = (name, ...content) =>
  createElement("td.name", { title: name }, content.length ? content : name);

export const renderImageCell = (image) =>
  createElement("td.image.quiet", { title: image }, getBaseName(image));

export const renderSymbolCells = (symbol, changes) => [
  renderNameCell(
    getSymbolName(symbol),
    createElement("a", { href: buildUrl({ symbol, ...changes }) }, getSymbolName(symbol)),
  ),
  renderImageCell(getImageName(symbol)),
];

export function renderThreadCell(thread) {
  const { tag, label } = threads[thread];
  return renderNameCell(label, createElement("a", { href: buildUrl({ thread: tag }) }, label));
}

export const renderSwatch = (colour, text) =>
  createElement("span.key", null, createElement("i", { style: { background: colour } }), text);
