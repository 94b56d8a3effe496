// The server renders every page. This keeps an open one up to date, and adds a few comforts.
"use strict";

const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Before the first paint, so that the page does not flash.
try {
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
} catch {
  // A browser may refuse storage. The theme is then the system's.
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.theme = root.dataset.theme === system ? "" : root.dataset.theme;
}

const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "short" });
const CLOCK = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];

function showLocalTimes(within) {
  for (const time of all("time", within)) {
    const date = new Date(time.dateTime);
    const seconds = (Date.now() - date) / 1000;
    const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? [];
    const ago = unit ? RELATIVE.format(-Math.floor(seconds / length), unit) : "just now";
    time.textContent = "ago" in time.dataset ? ago : CLOCK.format(date);
    time.title = date.toLocaleString();
  }
}

// Changes only what differs, so that focus, ticked boxes, selections and scrolling all stay.
function morph(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    const isLonger = wanted.data.startsWith(node.data);
    if (isLonger) node.appendData(wanted.data.slice(node.length));
    else node.data = wanted.data;
    return;
  }
  for (const { name } of [...node.attributes]) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const ids = new Set([...wanted.children].map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
  const byId = new Map([...node.children].map((child) => [child.id, child]));
  let next = node.firstChild;
  for (const child of [...wanted.childNodes]) {
    // Stray white space must not push an element with an id out of its place.
    while (child.id && byId.has(child.id) && next && !next.id) {
      next = next.nextSibling;
      (next?.previousSibling ?? node.lastChild).remove();
    }
    const old = child.id ? byId.get(child.id) : next?.id ? null : next;
    const fits = old?.nodeName === child.nodeName;
    if (fits) morph(old, child);
    if (fits && old === next) next = next.nextSibling;
    else node.insertBefore(fits ? old : child, next);
  }
  while (next && next !== node.lastChild) node.lastChild.remove();
  next?.remove();
}

const isAtEnd = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 8;

function update(page) {
  const main = document.querySelector("main");
  const scrolledUp = all("[data-follow]").filter((log) => !isAtEnd(log));
  showLocalTimes(page);
  for (const part of all("[data-live]")) {
    const wanted = page.getElementById(part.id);
    if (wanted) morph(part, wanted);
  }
  document.title = page.title;
  main.dataset.refresh = page.querySelector("main").dataset.refresh;
  for (const log of all("[data-follow]")) if (!scrolledUp.includes(log)) log.scrollTop = log.scrollHeight;
  countTicked();
  showReadout();
}

// A hidden tab asks only once a minute, which keeps the progress in its title.
let timer, isRefreshing = false;

function scheduleRefresh() {
  const seconds = Number(document.querySelector("main").dataset.refresh);
  clearTimeout(timer);
  if (seconds) timer = setTimeout(refresh, 1000 * (document.hidden ? 60 : seconds));
}

async function refresh() {
  if (isRefreshing || !document.querySelector("main").dataset.refresh) return;
  isRefreshing = true;
  let isAnswered = false;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
    // The token was revoked, or the job deleted. The page that says so takes this one's place.
    if ([401, 403, 404].includes(response.status)) return location.reload();
    const text = await response.text();
    isAnswered = response.status < 500;
    if (response.ok) update(new DOMParser().parseFromString(text, "text/html"));
  } catch (error) {
    if (isAnswered) throw error;
  } finally {
    isRefreshing = false;
    scheduleRefresh();
  }
  document.getElementById("offline").hidden = isAnswered;
}

function countTicked() {
  const button = document.querySelector("#compare button");
  const count = all("[form=compare]:checked").length;
  if (!button) return;
  button.textContent = count ? `Compare ${count}` : "Compare";
  button.classList.toggle("primary", count > 1);
}

// The chart that is being read, and how far along its steps, from 0 to 1.
let reading = null;

function showReadout() {
  for (const old of all(".readout, .cursor")) old.remove();
  if (!reading?.figure.isConnected) return;
  const { figure, share } = reading;
  const { last, width, height, points } = figure.dataset;
  const lines = JSON.parse(points);
  const nearest = (steps, step) => steps.reduce((a, b) => (Math.abs(b - step) < Math.abs(a - step) ? b : a));
  const step = nearest(lines.flatMap((line) => line.steps), share * last);
  const add = (parent, tag, className, textContent = "") =>
    parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
  const box = add(figure, "div", `readout ${step > last / 2 ? "left" : "right"}`);
  box.role = "status";
  add(box, "b", "", `step ${step.toLocaleString("en")}`);
  for (const { style, label, steps, values } of lines) {
    const own = nearest(steps, step);
    const row = add(box, "span", `key ${style}`, `${label} `);
    add(row, "b", "", String(values[steps.indexOf(own)] ?? "not finite"));
    if (own !== step) add(row, "span", "soft", ` at ${own.toLocaleString("en")}`);
  }
  const svg = figure.querySelector("svg");
  const cursor = svg.appendChild(document.createElementNS(svg.namespaceURI, "line"));
  const x = (step / last) * width;
  for (const [name, value] of Object.entries({ class: "cursor", x1: x, x2: x, y2: height })) cursor.setAttribute(name, value);
}

function read(figure, share) {
  if (!figure && !reading) return;
  reading = figure && { figure, share: Math.min(Math.max(share, 0), 1) };
  showReadout();
}

function followPointer(event) {
  const svg = event.target.closest?.("figure[data-points] svg");
  if (!svg) return read(null);
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  read(svg.parentNode, x / svg.parentNode.dataset.width);
}

function selectFaultyLine() {
  const text = document.querySelector("textarea[data-line]");
  if (!text) return;
  const lines = text.value.split("\n");
  const index = Math.min(text.dataset.line, lines.length) - 1;
  const start = lines.slice(0, index).reduce((sum, line) => sum + line.length + 1, 0);
  text.focus({ preventScroll: true });
  text.setSelectionRange(start, start + lines[index].length);
  text.scrollTop = (index / lines.length) * text.scrollHeight - text.clientHeight / 2;
}

addEventListener("pointermove", followPointer);
addEventListener("pointerdown", followPointer);
addEventListener("focusout", () => read(null));
addEventListener("change", countTicked);
addEventListener("pageshow", countTicked);
addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.id === "theme") switchTheme();
  if (button?.dataset.open) document.getElementById(button.dataset.open).showModal();
  if (button?.matches("[data-close]")) button.closest("dialog").close();
  if (button?.matches("[data-back]")) history.back();
});
addEventListener("keydown", (event) => {
  const { key, target } = event;
  const search = document.querySelector("[type=search]");
  if (key === "Enter" && target.matches("textarea") && (event.ctrlKey || event.metaKey)) target.form.requestSubmit();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "/" && search && target !== search) {
    event.preventDefault();
    search.select();
    search.focus();
  }
  const move = { ArrowLeft: -0.02, ArrowRight: 0.02 }[key];
  if (move && target.matches("figure")) read(target, (reading?.figure === target ? reading.share : 0.5) + move);
  if (key === "Escape") read(null);
});
addEventListener("DOMContentLoaded", () => {
  showLocalTimes(document);
  for (const log of all("[data-follow]")) log.scrollTop = log.scrollHeight;
  selectFaultyLine();
  scheduleRefresh();
});
