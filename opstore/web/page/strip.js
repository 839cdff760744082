// The cost of each session, when the selected sessions are not parts of one time axis.
import { data } from "./data.js";
import { createElement } from "./dom.js";
import { formatCount, formatPercent, formatPeriod, isDurationEvent } from "./format.js";
import { getCurrentScope } from "./state.js";

export function renderTimeStrip() {
  const epochs = data.trend.filter((row) => row.event === getCurrentScope().event.name);
  if (epochs.length < 2) return null;
  const isTimed = epochs.every((row) => row.per_second !== null);
  const getBarValue = (row) => (isTimed ? row.per_second : row.period);
  const maxValue = epochs.reduce((maximum, row) => Math.max(maximum, getBarValue(row)), 0);
  const formatRate = (value) => `${formatPeriod(value)} ${isTimed ? "a second" : "a session"}`;
  const bars = epochs.map((row) => {
    const samples = isDurationEvent() ? "" : `${formatCount(row.samples)} samples, `;
    const title = `${row.session}, ${row.started}\n${samples}${formatRate(getBarValue(row))}`;
    return createElement("i", {
      title,
      style: { "--part": formatPercent(getBarValue(row), maxValue) },
    });
  });
  return [
    createElement("div.epochs", null, bars),
    createElement("p.axis.quiet", null, [
      createElement("span", null, epochs[0].started),
      createElement(
        "span",
        null,
        `${formatCount(epochs.length)} sessions, all threads and time, up to ${formatRate(maxValue)}`,
      ),
      createElement("span", null, epochs.at(-1).started),
    ]),
  ];
}
