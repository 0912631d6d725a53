"use strict";
// Text from vLLM only ever becomes text nodes and attribute values.
const SVG_TAGS = new Set(["svg", "g", "rect", "line", "text", "title"]);
const byId = (id) => document.getElementById(id);

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value || value === 0) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const shown = new Map();

// What has not changed stays in place, so that a selection or an open fold outlives a refresh.
function show(id, ...children) {
  const fresh = make("div", {}, children);
  if (shown.get(id) === fresh.innerHTML) return;
  shown.set(id, fresh.innerHTML);
  byId(id).replaceChildren(...fresh.childNodes);
}

function table(headings, rows) {
  const row = (tag) => (cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  return make("table", {}, make("thead", {}, row("th")(headings)), make("tbody", {}, rows.map(row("td"))));
}

function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  return seconds < 120 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;
}
