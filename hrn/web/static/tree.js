// The tree in the sidebar, with each node's counts.

import { $, h, icon, key, number, put, spell } from "./dom.js";

const OPEN_BELOW = 24;

export class Tree {
  element = $("#tree");
  /** `{path, labelled, proposed}`, each before its children. */
  nodes = [];
  #open = new Map();
  #current = null;

  constructor(visit) {
    this.visit = visit;
    this.element.onkeydown = (event) => this.#key(event);
  }

  find = (path) => this.nodes.find((node) => key(node.path) === key(path));

  update(nodes) {
    this.nodes = nodes;
    this.#draw();
  }

  /** Mark the node whose view is open, or none. */
  mark(path) {
    this.#current = key(path);
    path?.forEach((_, depth) => this.#open.set(key(path.slice(0, depth + 1)), true));
    this.#draw();
    this.element.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  }

  focus = () => this.element.querySelector('[tabindex="0"]')?.focus();

  #isOpen = (path) => this.#open.get(key(path)) ?? this.nodes.length < OPEN_BELOW;

  #setOpen(path, open) {
    this.#open.set(key(path), open);
    this.#draw();
  }

  #draw() {
    const focused = this.element.contains(document.activeElement) && key(document.activeElement.path);
    const rows = [];
    let closedAt = Infinity;
    for (const [index, node] of this.nodes.entries()) {
      if (node.path.length > closedAt) continue;
      closedAt = this.#isOpen(node.path) ? Infinity : node.path.length;
      rows.push(this.#row(node, this.nodes[index + 1]?.path.length > node.path.length));
    }
    put(this.element, rows.length ? rows : h("p.muted", {}, "No names yet. The tree grows as you label."));
    const entry = rows.find((row) => key(row.path) === (focused || this.#current)) ?? rows[0];
    if (entry) entry.tabIndex = 0;
    if (focused) entry?.focus({ preventScroll: true });
  }

  #row({ path, labelled, proposed }, hasChildren) {
    const open = this.#isOpen(path);
    const twist = (event) => {
      event.stopPropagation();
      this.#setOpen(path, !open);
    };
    const row = h(
      "div.row",
      {
        role: "treeitem",
        tabindex: -1,
        title: `${spell(path)}: ${number(labelled)} labelled, ${number(proposed)} proposed`,
        "aria-level": path.length,
        "aria-expanded": hasChildren ? open : null,
        "aria-current": key(path) === this.#current,
        style: { "--depth": path.length - 1 },
        onclick: () => this.visit(path),
      },
      h("span.twist", hasChildren ? { onclick: twist } : {}, hasChildren && icon("right")),
      h("span.clip", {}, path.at(-1)),
      h("span.count", {}, h("b", {}, number(labelled)), proposed && ` +${number(proposed)}`),
    );
    row.path = path;
    return row;
  }

  #key(event) {
    const row = event.target;
    const action = {
      ArrowDown: () => row.nextElementSibling?.focus(),
      ArrowUp: () => row.previousElementSibling?.focus(),
      ArrowRight: () => this.#setOpen(row.path, true),
      ArrowLeft: () => this.#setOpen(row.path, false),
      Enter: () => this.visit(row.path),
    }[event.key];
    if (!action || !row.path) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }
}
