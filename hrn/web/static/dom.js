// Building the page. Text only ever becomes a text node, so that no name can act as markup.

export const $ = (selector) => document.querySelector(selector);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value != null) element.setAttribute(name, value);
  }
  put(element, ...children);
  return element;
}

/** Replace an element's children. Lists are flattened, and anything falsy is left out. */
export const put = (element, ...children) => element.replaceChildren(...children.flat(2).filter(Boolean));

/** An element from `tag.class.class`, its attributes and its children. */
export function h(kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  element.classList.add(...classes);
  return element;
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const icon = (name, classes = "") =>
  svg("svg", { class: `icon ${classes}`, "aria-hidden": true }, svg("use", { href: `#i-${name}` }));

export const kbd = (key) => h("kbd", {}, key);
export const bar = (...shares) =>
  h("div.bar", {}, shares.map((share) => h("span", { style: { width: `${100 * share}%` } })));
export const thumbnail = (id) => h("img", { src: `photos/${id}/small`, alt: "" });

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
/** A probability, which is never shown as a certainty. */
export const chance = (probability) => percent(Math.min(probability, 0.99));

export const key = (path) => JSON.stringify(path);
export const spell = (path) => path.join(" › ");

/** Run `draw` only if `data` differs from last time, so that polling disturbs no focus or click. */
export function onChange(element, data, draw) {
  const signature = JSON.stringify(data);
  if (element.signature === signature) return;
  element.signature = signature;
  put(element, draw());
}

let hiding;
export function toast(message, bad = false) {
  const element = $("#toast");
  element.textContent = message;
  element.className = bad ? "bad" : "";
  element.onclick = () => element.hidePopover();
  element.hidePopover(); // Showing it anew lifts it above any open dialog.
  element.showPopover();
  clearTimeout(hiding);
  hiding = setTimeout(() => element.hidePopover(), bad ? 12000 : 2200);
}
