// What the other scripts share. Text from the data reaches the page only as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const most = (items, amount) => items.reduce((a, item) => Math.max(a, amount(item)), -Infinity);
const inOrder = new Intl.Collator("en", { numeric: true }).compare;  // CPU:2 is before CPU:10.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const link = (text, onclick) => html("button", { class: "link", onclick }, text);
const faint = (...parts) => html("span", { class: "faint" }, parts);
const swatch = (background) => html("span", { class: "swatch", style: `background: ${background}` });
const commas = (parts) => parts.flatMap((part, i) => (i ? [", ", part] : [part]));

function refill(element, ...children) {
  element.replaceChildren();
  return filled(element, {}, children);
}

const unpacked = new Map();

function unpack(packed) {
  if (!unpacked.has(packed)) {
    const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    unpacked.set(packed, new Response(stream).json());
  }
  return unpacked.get(packed);
}

// ---- Figures and names ----

function withUnit(value, units) {
  const rounded = Number(value.toPrecision(3));
  const [size, name] = units.find(([size]) => Math.abs(rounded) >= size) ?? units.at(-1);
  return `${Number((rounded / size).toPrecision(3))}\u00a0${name}`;
}

const metric = (unit) => (value) =>
  withUnit(value, [..."TGMk", ""].map((prefix, i) => [1000 ** (4 - i), prefix + unit]));
const bytes = metric("B"), bandwidth = metric("B/s"), flops = metric("FLOP/s");
const seconds = (value) =>
  (value ? withUnit(value, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]) : "0");
const percent = (part) => (part && part < 0.001 ? "<0.1%" : `${(100 * part).toFixed(1)}%`);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shortened = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);

const allSeconds = sum(data.sites, (site) => site.seconds);
const shareOf = (time) => time / (allSeconds || 1);
const planSeconds = (plan) => sum(plan.sites, (site) => data.sites[site].seconds);
const compileSeconds = (plan) => sum(plan.compiled, ([from, to]) => to - from);
const devicesOf = (site) => (site.source ? `${site.source} → ${site.device}` : site.device);
const lineLabel = (number) => data.lines[number]?.label ?? "";

function lineText(number) {
  const line = data.lines[number];
  return line?.context[line.number - line.first]?.trim() ?? "";
}

const lineOfCode = (number) => [lineLabel(number), " ", html("code", { class: "faint" }, lineText(number))];

// Steps of the golden angle keep neighbours apart in hue. Grey is for copies alone.
const hue = (number, lightness) => `hsl(${Math.round(number * 137.5) % 360} 65% ${lightness}%)`;
const COPY = "repeating-linear-gradient(135deg, #8892a2 0 2px, #e3e6ec 2px 5px)";
const paintOf = (site) => (site.isKernel ? hue(site.colour, 70) : COPY);

// ---- Controls ----

// A row of buttons, of which one is chosen. `actions` maps their labels to what they do.
function tabs(actions) {
  const row = html("nav");
  row.choose = (label) => {
    for (const button of row.children) button.classList.toggle("chosen", button.name === label);
    return actions[label]();
  };
  for (const name of Object.keys(actions)) {
    row.append(html("button", { name, onclick: () => row.choose(name) }, name));
  }
  return row;
}

// Each column is a heading and a class. Rows beyond the first few wait behind a link.
function table(id, columns, rows, first = Infinity) {
  const cells = (tag, parts) => html("tr", {}, parts.map((part, i) => html(tag, { class: columns[i][1] }, part)));
  const body = html("tbody", {}, rows.slice(0, first).map((row) => cells("td", row)));
  const more = rows.length > first && link(`${rows.length - first} more`, () => {
    filled(body, {}, rows.slice(first).map((row) => cells("td", row)));
    more.remove();
  });
  return html("div", { id }, html("table", {}, html("thead", {}, cells("th", columns.map(([name]) => name))), body), more);
}

// Calls `moved(dx, dy)` during a drag. The click that ends one goes nowhere.
function onDrag(element, moved) {
  let last = null, isDrag = false;
  const follow = (event) => {
    if (!(event.buttons & 1)) return removeEventListener("pointermove", follow);
    const dx = event.clientX - last.clientX, dy = event.clientY - last.clientY;
    if (!isDrag && Math.hypot(dx, dy) < 4) return;  // A hand shakes as it clicks.
    element.setPointerCapture(event.pointerId);
    last = event, isDrag = true;
    showTooltip(event, null);
    moved(dx, dy);
  };
  element.addEventListener("pointerdown", (event) => {
    last = event, isDrag = false;
    addEventListener("pointermove", follow);  // One quick move may already leave the element.
    addEventListener("pointerup", () => removeEventListener("pointermove", follow), { once: true });
  });
  element.addEventListener("click", (event) => {
    if (isDrag) event.stopImmediatePropagation();
    isDrag = false;
  }, { capture: true });
}

// Calls `zoomed(factor, x, y)` for the wheel.
function onZoom(element, zoomed) {
  element.addEventListener("wheel", (event) => {
    event.preventDefault();
    const box = element.getBoundingClientRect();
    zoomed(Math.exp(-event.deltaY / 500), event.clientX - box.left, event.clientY - box.top);
  }, { passive: false });
}

function showTooltip({ clientX, clientY }, lines) {
  const tip = byId("tooltip");
  if ((tip.hidden = !lines)) return;
  refill(tip, lines.filter(Boolean).map((line) => html("div", {}, line)));
  const left = Math.min(clientX + 12, innerWidth - tip.offsetWidth - 4);
  const top = clientY + 16 + tip.offsetHeight < innerHeight ? clientY + 16 : clientY - tip.offsetHeight - 8;
  tip.style.translate = `${left}px ${top}px`;
}

// `describe(event)` gives the lines of a tooltip, or nothing.
function withTooltip(element, describe) {
  element.addEventListener("pointermove", (event) => event.buttons || showTooltip(event, describe(event)));
  element.addEventListener("pointerleave", (event) => showTooltip(event, null));
  return element;
}
