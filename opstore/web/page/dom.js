// DOM construction. Strings always become text nodes, so no name is parsed as markup.

export const getElement = (id) => document.getElementById(id);

/** `spec` is a tag with classes, such as "td.number". Children may be nested, or false. */
export function createElement(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const { style = {}, ...attributes } = properties ?? {};
  const element = Object.assign(document.createElement(tag), attributes);
  if (classes.length) element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  if (children.length) setChildren(element, children);
  return element;
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

export const renderNote = (...text) => createElement("p.note", null, text);

export const renderSection = (title, ...content) =>
  createElement("section", null, createElement("h2", null, title), content);

/** A heading that starts with "#" marks a numeric column. */
export function renderTable(name, headings, rows) {
  const renderHeading = (text) =>
    text.nodeType
      ? text
      : createElement(text[0] === "#" ? "th.number" : "th", null, text.replace("#", ""));
  const head = createElement("thead", null, createElement("tr", null, headings.map(renderHeading)));
  return createElement(`table.${name}`, null, head, createElement("tbody", null, rows));
}

export const renderToggle = (id, text, isOn, onclick) =>
  createElement("button", { id, onclick, ariaPressed: String(isOn) }, text);
