"use strict";
// Text from vLLM only ever becomes text nodes and attribute values.
const SVG_TAGS = new Set(["svg", "rect", "line", "title"]);
const byId = (id) => document.getElementById(id);

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value || value === 0) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// Nodes stay in place and only what differs is changed, so scrolling, selections and open folds outlive a refresh.
function show(id, ...children) {
  update(byId(id), make("div", {}, children));
}

function showBox(id, ...children) {
  show(id, children);
  byId(id).hidden = !present(children).length;
}

function update(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, index) => {
    const kept = old.childNodes[index];
    if (!kept) return old.append(node);
    if (kept.nodeName !== node.nodeName) return kept.replaceWith(node);
    if (node.nodeType === Node.TEXT_NODE) return kept.data !== node.data && (kept.data = node.data);
    for (const name of new Set([...kept.getAttributeNames(), ...node.getAttributeNames()])) {
      const value = node.getAttribute(name);
      if (name === "open" || value === kept.getAttribute(name)) continue;
      value === null ? kept.removeAttribute(name) : kept.setAttribute(name, value);
    }
    update(kept, node);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

// On a phone each row becomes a card, whose cells show their headings.
function table(headings, rows) {
  const cells = (row) => row.map((cell, index) => make("td", { "data-heading": headings[index] }, cell));
  return make("table", {},
    make("thead", {}, make("tr", {}, headings.map((heading) => make("th", {}, heading)))),
    make("tbody", {}, rows.map((row) => make("tr", {}, cells(row)))));
}

const fold = (summary, ...children) => make("details", {}, make("summary", {}, summary), children);
const clock = (time) => new Date(time * 1000).toLocaleString(undefined, { timeZoneName: "short" });
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const badge = (status) => make("span", { class: `badge ${status}` }, status);

function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

// Makes links of the addresses in stallscope's own advice. Text from vLLM or its clients never passes through here.
function withLinks(text) {
  return text.split(/(https:\/\/[^\s()]*[^\s().,;:])/).map((piece, index) =>
    index % 2 ? make("a", { href: piece, target: "_blank", rel: "noreferrer" }, piece) : piece);
}
