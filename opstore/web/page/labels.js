// Shortens names to a width. opstore/export/labels.py does the same for SVG; a test compares them.
import { createElement, getElement } from "./dom.js";

const SCRIPT_NAME = /^(.+?) \(((?:[^()]*\/)?([^/()]*[^/().][.:][^/()]+|<[^/]+>))\)$/;
const NAME_TOKEN = new RegExp(
  [
    String.raw`\boperator(?:\(\)|\[\]|<=>|<<=?|<=?|[-+*/%^&|~!=>,]+| \w+(?:\[\])?)`,
    String.raw`\(\*[^()]+\)(?=\.)|(?<=\.)<\w+>|->|::`,
    String.raw`\.(?:constprop|isra|part|cold|llvm|lto_priv|so\b|(?:func|gowrap|deferwrap)?\d)`,
    String.raw`\w+|[^]`,
  ].join("|"),
  "gu",
);
const NAME_NOISE = /\(anonymous namespace\)::|::h[0-9a-f]{16}$|(?<=\)) const\b/g;
const RUST_IMPL = /^<(?:&|mut |dyn )*([\w:]+).*? as .*>(?=::)/;
const NAME_WORD = /[\p{L}\p{N}_]+/gu;
const MIN_LABEL_CHARACTERS = 3;

/** Splits `name` before each scope, without return type, template arguments and parameters. */
function splitScopes(name) {
  const tokens = name.replace(NAME_NOISE, "").replace(RUST_IMPL, "$1").match(NAME_TOKEN) ?? [];
  let [scopes, depth, parameters, isInParameters] = [[""], 0, "", false];
  for (const [index, token] of tokens.entries()) {
    if (depth || (index && ["<", "(", "["].includes(token))) {
      if (!depth) isInParameters = token === "(";
      if (!depth && isInParameters) parameters = "(";
      else if (isInParameters) parameters += token;
      depth += ["<", "(", "["].includes(token) - [">", ")", "]"].includes(token);
    } else if (["::", ".", "/"].includes(token)) scopes.push(token);
    else if (token !== " " || !name.includes("(")) scopes[scopes.length - 1] += token;
    else if (parameters) break;
    else if (tokens[index + 1] !== "<") scopes = [""];
  }
  return [scopes, parameters];
}

const listSuffixes = (scopes) =>
  scopes.map((_, index) =>
    scopes
      .slice(index)
      .join("")
      .replace(/^(::|[./])/, ""),
  );

/** Returns `name` and its abbreviations, from the most to the least informative. */
function listAbbreviations(name) {
  const [, scriptFunction, , fileName] = SCRIPT_NAME.exec(name) ?? [];
  let labels;
  if (scriptFunction) {
    const isAnonymous = /^[(<]/.test(scriptFunction);
    const shortLabels = isAnonymous ? [fileName] : listSuffixes(scriptFunction.split(/(?=\.)/));
    labels = [`${scriptFunction} (${fileName})`, ...shortLabels];
  } else if (/^[/[]/.test(name)) labels = name[0] === "/" ? [name.split("/").at(-1)] : [];
  else {
    const [scopes, parameters] = splitScopes(name);
    const suffixes = listSuffixes(scopes);
    labels = [suffixes[0] + parameters, ...suffixes];
  }
  return [...new Set([name, ...labels.filter(Boolean)])];
}

/** Cuts the middle of `text`, since names that share a prefix differ at the end. */
function elideMiddle(text, doesFit) {
  const characters = [...text.replace(/^_+/, "")];
  if (characters.length && doesFit(`…${characters.join("")}`)) return `…${characters.join("")}`;
  const elide = (count) =>
    `${characters.slice(0, count - (count >> 1)).join("")}…${characters.slice(characters.length - (count >> 1)).join("")}`;
  let count = MIN_LABEL_CHARACTERS - 1;
  while (count + 1 < characters.length && doesFit(elide(count + 1))) count++;
  return count < MIN_LABEL_CHARACTERS ? "" : elide(count);
}

/**
 * Returns a function from one of `names` and a width to a label no wider, by `measureText`.
 * An abbreviation that several names share is followed by a word that tells them apart.
 */
export function createLabeler(names, measureText) {
  const abbreviations = new Map([...new Set(names)].map((name) => [name, listAbbreviations(name)]));
  const namesByLabel = new Map();
  for (const [name, labels] of abbreviations) {
    for (const label of labels) {
      if (!namesByLabel.has(label)) namesByLabel.set(label, []);
      namesByLabel.get(label).push(name);
    }
  }
  const listWords = (name) => [...new Set(name.match(NAME_WORD))];
  const wordsByLabel = new Map();
  function qualifyLabel(label, name) {
    const peers = namesByLabel.get(label);
    if (peers.length === 1 || label === name) return label;
    if (!wordsByLabel.has(label))
      wordsByLabel.set(label, Map.groupBy(peers.flatMap(listWords), String));
    const countPeers = (word) => wordsByLabel.get(label).get(word).length;
    const [word] = listWords(name).sort((left, right) => countPeers(left) - countPeers(right));
    return word && countPeers(word) < peers.length ? `${label} …${word}` : label;
  }
  return (name, width) => {
    const doesFit = (text) => measureText(text) <= width;
    if (doesFit(name)) return name;
    const labels = abbreviations.get(name);
    return (
      labels.map((label) => qualifyLabel(label, name)).find(doesFit) ??
      labels.find(doesFit) ??
      elideMiddle(labels.at(-1), doesFit)
    );
  };
}

/** Returns a function that gives the width of a text in the monospace `font`. */
export function createTextMeasurer(font) {
  const context = Object.assign(createElement("canvas").getContext("2d"), { font });
  const characterWidth = context.measureText("m").width;
  return (text) =>
    /^[ -~…]*$/.test(text) ? text.length * characterWidth : context.measureText(text).width;
}

/** Abbreviates the names that overflow their cells. The full name stays as the element's text. */
function labelNameCells() {
  const cells = [...getElement("view").querySelectorAll("td.name:not(:has([data-label]))")];
  const elements = cells.map((cell) => cell.querySelector("a, button")).filter(Boolean);
  if (!elements.length) return;
  const { fontSize, fontFamily } = getComputedStyle(cells[0]);
  const measureText = createTextMeasurer(`${fontSize} ${fontFamily}`);
  const names = elements.map((element) => element.textContent);
  // All widths are read before any label is set, so that the layout is computed once.
  const widths = elements.map((element) => {
    const [cell, range] = [element.closest("td"), new Range()];
    range.selectNodeContents(element);
    const padding = Number.parseFloat(getComputedStyle(cell).paddingRight);
    return cell.getBoundingClientRect().right - padding - range.getBoundingClientRect().left;
  });
  if (names.every((name, index) => measureText(name) <= widths[index])) return;
  const fitLabel = createLabeler(names, measureText);
  for (const [index, element] of elements.entries()) {
    const label = fitLabel(names[index], widths[index]);
    if (label && label !== names[index]) element.dataset.label = label;
  }
}

function labelSelectedName() {
  const element = getElement("selected").querySelector("strong");
  if (!element || element.scrollWidth <= element.clientWidth) return;
  const { fontWeight, fontSize, fontFamily } = getComputedStyle(element);
  const context = createElement("canvas").getContext("2d");
  context.font = `${fontWeight} ${fontSize} ${fontFamily}`;
  const fitLabel = createLabeler([element.textContent], (text) => context.measureText(text).width);
  element.textContent = fitLabel(element.textContent, element.clientWidth) || element.textContent;
}

new MutationObserver(labelSelectedName).observe(getElement("selected"), { childList: true });
new MutationObserver(labelNameCells).observe(getElement("view"), {
  childList: true,
  subtree: true,
});
