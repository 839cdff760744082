// What a search matches. All views use these functions, so it has one meaning.
import { data, getImageName } from "./data.js";
import { sumMarkedSlices } from "./scope.js";
import { markMatchingStacks, SYMBOL_COUNT } from "./stacks.js";
import { state } from "./state.js";

const isImageAlias = (pattern, name) => name.endsWith(`/${pattern}`);

const imageFrames = new Set(data.imageFrames);
// A comparison also has the names that only its earlier side sampled.
const comparedNames = [
  ...(data.diff?.rows ?? []).map((row) => [row.symbol, row.image, row.members]),
  // With no stacks, a graph also has a frame for each image, which is no symbol.
  ...Object.values(data.diff?.names ?? {}).filter(
    ([name, image]) => !isImageAlias(name, `/${image}`),
  ),
];
const searchableSymbols = [
  ...data.symbols.name.filter((_, symbol) => !imageFrames.has(symbol)),
  ...comparedNames.map(([name]) => name),
];
const searchableImages = [...data.images, ...comparedNames.map(([, image]) => image)];

const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/** Returns the regular expression of a glob, with the syntax of Python's fnmatch. */
function translateGlob(glob) {
  return glob.replace(
    /\*+|\[(!?)((?<=!)\]?[^\]]*|(?!!)\]?[^\]]*)(?<!\[!?)\]|./gs,
    (token, negation, set) => {
      if (set !== undefined) return `[${negation && "^"}${set.replace(/[\\\]^]/g, "\\$&")}]`;
      if (token[0] === "*") return ".*";
      return token === "?" ? "." : escapeRegExp(token);
    },
  );
}

/** Whether `pattern` is `name` without its file, return type, template or parameters. */
function isSymbolAlias(pattern, name) {
  if (name.startsWith(`${pattern} (`)) return true;
  const script = /^(.+?) \((?:\/.*|<.*|node:.*|.*(?:\.pyw?|\.[cm]?[jt]sx?|:\d+))\)$/.exec(name);
  if (script?.[1].endsWith(`.${pattern}`)) return true;
  const start = name.indexOf(pattern);
  const prefix = name.slice(0, start);
  if (!/^(?:[(<]|@@|\[abi:)/.test(name.slice(start + pattern.length))) return false;
  const isBalanced = prefix.split("<").length === prefix.split(">").length;
  return !prefix || (prefix.endsWith(" ") && !prefix.includes("(") && isBalanced);
}

/** As `match_pattern` in query/patterns.py: literally, then by alias, then as a glob. */
function matchPattern(pattern, names, isAlias) {
  if (names.includes(pattern)) return [pattern];
  const aliases = names.filter((name) => name.includes(pattern) && isAlias(pattern, name));
  if (aliases.length || !/[*?[]/.test(pattern)) return aliases;
  const directories = isAlias === isImageAlias ? "(?:.*/)?" : "";
  const expression = new RegExp(`^${directories}${translateGlob(pattern)}$`, "su");
  return names.filter((name) => expression.test(name));
}

/** Returns the matching symbol names and image names. Throws SyntaxError for a broken pattern. */
function findMatchingNames(pattern) {
  if (/^\/.+\/$/.test(pattern)) {
    const expression = new RegExp(pattern.slice(1, -1));
    return [searchableSymbols.filter((name) => expression.test(name)), []];
  }
  // The rules of --focus come first, so that what it accepts has the same share here.
  const symbols = matchPattern(pattern, searchableSymbols, isSymbolAlias);
  const canMatchImages =
    searchableImages.includes(pattern) ||
    pattern.includes("/") ||
    !(symbols.length || /[*?]/.test(pattern));
  const images = canMatchImages ? matchPattern(pattern, searchableImages, isImageAlias) : [];
  if (symbols.length || images.length) return [symbols, images];
  const text = pattern.toLowerCase();
  const containsText = (name) => name.toLowerCase().includes(text);
  const partialMatches = searchableSymbols.filter(containsText);
  return [partialMatches, partialMatches.length ? [] : searchableImages.filter(containsText)];
}

/** The stacks that contain a symbol that `isMatch` marks, and their cost in each slice. */
function buildHighlight(isMatch) {
  const isNodeMatch = markMatchingStacks(isMatch);
  return { isMatch, isNodeMatch, sliceCosts: sumMarkedSlices(isNodeMatch) };
}

function runSearch(pattern) {
  let [symbols, images, error] = [new Set(), new Set(), ""];
  try {
    [symbols, images] = findMatchingNames(pattern).map((names) => new Set(names));
    if (!symbols.size && !images.size) error = `No symbol or image matches ${pattern}`;
  } catch (exception) {
    if (!(exception instanceof SyntaxError)) throw exception;
    error = `Cannot search for ${pattern}: ${exception.message}`;
  }
  // A compared name, such as `parse`, stands for its members, such as `parse.constprop.0`.
  const memberNames = new Set(
    comparedNames
      .filter(([name]) => symbols.has(name))
      .flatMap(([, , members]) => members.map(([name]) => name)),
  );
  const isMatch = new Uint8Array(
    data.symbols.name.map(
      (name, symbol) =>
        images.has(getImageName(symbol)) ||
        ((symbols.has(name) || memberNames.has(name)) && !imageFrames.has(symbol)),
    ),
  );
  return { pattern, symbols, images, error, ...buildHighlight(isMatch) };
}

let lastSearch = null;
let lastSelection = null;

/** Returns the result of `state.search`, or null if that is empty. */
export function getSearch() {
  if (!state.search) return null;
  if (lastSearch?.pattern !== state.search) lastSearch = runSearch(state.search);
  return lastSearch;
}

/** Returns the stacks that contain `state.symbol`, or null if no symbol is selected. */
export function getSelectionHighlight() {
  if (state.symbol < 0) return null;
  if (!lastSelection?.isMatch[state.symbol]) {
    const isMatch = new Uint8Array(SYMBOL_COUNT);
    isMatch[state.symbol] = 1;
    lastSelection = buildHighlight(isMatch);
  }
  return lastSelection;
}

/** Whether the search matches the symbol with this id. An empty search matches all. */
export const isSymbolMatch = (symbol) => Boolean(getSearch()?.isMatch[symbol] ?? true);

/** The same for a function that may have no id. */
export function isNameMatch(name, image) {
  const search = getSearch();
  return !search || search.symbols.has(name) || search.images.has(image);
}
