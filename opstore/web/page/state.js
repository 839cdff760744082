// The state that all views share. It is stored in the URL, so browser history restores it.
import { data } from "./data.js";
import { getScope } from "./scope.js";
import { contextGroupsByTag } from "./threads.js";

/** The views whose numbers are summed when the page is written, for all threads and all time. */
const UNNARROWED_VIEWS = ["diff", "code"];

const DEFAULTS = {
  view: data.diff ? "diff" : "summary",
  event: 0,
  thread: "",
  time: "",
  allLanes: 0,
  symbol: -1,
  search: "",
  zoom: "",
  diffZoom: "",
  inverted: 0,
  sort: "self",
  ascending: 0,
  image: -1,
  range: "",
};
const LIMITS = {
  event: data.events.length,
  allLanes: 2,
  symbol: data.symbols.name.length,
  image: data.images.length,
  inverted: 2,
};

export const state = { ...DEFAULTS };
export const canNarrowView = () => !UNNARROWED_VIEWS.includes(state.view);
export const getCurrentScope = () =>
  canNarrowView() ? getScope(state.event, state.thread, state.time) : getScope(state.event);

// A zoom is the path of symbols to a frame, so it holds for any event, thread and time range.
const getZoomKey = () => (state.view === "diff" ? "diffZoom" : "zoom");
export const getZoomPath = () => state[getZoomKey()].split(".").filter(Boolean).map(Number);
export const getZoomChanges = (path) => ({ [getZoomKey()]: path.join(".") });

/** Loads `state` from the URL fragment, ignoring unknown keys and out-of-range values. */
export function readUrl() {
  Object.assign(state, DEFAULTS);
  for (const [name, text] of new URLSearchParams(location.hash.slice(1))) {
    if (typeof DEFAULTS[name] === "string") state[name] = text;
    else if (name in DEFAULTS && /^\d+$/.test(text) && Number(text) < (LIMITS[name] ?? Infinity)) {
      state[name] = Number(text);
    }
  }
  if (!contextGroupsByTag.has(state.thread)) state.thread = "";
}

export function buildUrl(changes) {
  const entries = Object.entries({ ...state, ...changes });
  return `#${new URLSearchParams(entries.filter(([name, value]) => value !== DEFAULTS[name]))}`;
}

export function updateState(changes, replace = false) {
  if (buildUrl(changes) === buildUrl({})) return;
  history[replace ? "replaceState" : "pushState"](null, "", buildUrl(changes));
  dispatchEvent(new PopStateEvent("popstate"));
}

/**
 * A map for what Back must not undo, such as the theme. It lasts through reloads of the tab, unless
 * the browser denies storage.
 */
export class PersistentMap extends Map {
  constructor(name) {
    super();
    this.storageKey = `opstore ${location.pathname} ${name}`;
    try {
      for (const entry of JSON.parse(sessionStorage.getItem(this.storageKey)) ?? [])
        super.set(...entry);
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
    }
  }

  set(key, value) {
    super.set(key, value);
    try {
      sessionStorage.setItem(this.storageKey, JSON.stringify([...this]));
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
    }
    return this;
  }
}
