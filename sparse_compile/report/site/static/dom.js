// Builds elements. Strings only ever become text nodes, so no name or message can become markup.
"use strict";

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function el(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (typeof value === "function") node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const fill = (id, ...children) => byId(id).replaceChildren(...present(children));
const unique = (values) => [...new Set(values)];
const notice = (...children) => el("div.notice", {}, children);
const paragraph = (...children) => el("p", {}, children);
const muted = (...children) => el("span.muted", {}, children);
const joined = (nodes, separator) => present(nodes).flatMap((node, n) => (n ? [separator, node] : [node]));
const action = (label, onclick, properties) => el("button.link", { type: "button", onclick, ...properties }, label);

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    groups.has(name) ? groups.get(name).push(item) : groups.set(name, [item]);
  }
  return groups;
}

/** The first of those with the highest score. */
const best = (items, score) => items.reduce((kept, item) => (score(item) > score(kept) ? item : kept), items[0]);

function command(text) {
  const copy = el("button", { type: "button" }, "Copy");
  copy.onclick = async () => {
    await navigator.clipboard.writeText(text);
    copy.textContent = "Copied";
  };
  return el("div.command", {}, el("pre", {}, text), navigator.clipboard && copy);
}

// Each state and verdict has a sign and a word besides its colour.
const BADGES = {
  ok: ["good", "✓"],
  slower: ["doubt", "▽"],
  unsupported: ["quiet", "○"],
  wrong: ["bad", "≠"],
  failed: ["bad", "✕"],
  "timed out": ["bad", "✕"],
  "out of memory": ["bad", "✕"],
  worse: ["bad", "▲"],
  undone: ["quiet", "↩"],
  better: ["good", "▼"],
  regressed: ["bad", "▲"],
  accepted: ["doubt", "△"],
  inconclusive: ["doubt", "?"],
  improved: ["good", "▼"],
  unchanged: ["quiet", "="],
  "not compared": ["quiet", "○"],
};

function badge(word, text = word) {
  const [tone, sign] = BADGES[word];
  return el(`span.badge.${tone}`, {}, el("span", { "aria-hidden": true }, sign, " "), text);
}
