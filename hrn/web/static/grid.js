// The photos in their groups, the cursor, and what is picked out.

import { $, chance, h, icon, key, number, spell } from "./dom.js";

const HEADINGS = {
  unknown: ["No proposal", ""],
  random: ["Spot checks", "drawn at random"],
  cluster: ["Look-alikes", "no proposal"],
  unreadable: ["Cannot be read", "open one to see why"],
};
const SIZES = [84, 104, 128, 156, 196, 260, 360];
/** Photos that are answered one by one start larger than those that are confirmed together. */
const FIRST_SIZE = { single: 3, bulk: 2 };

export class Grid {
  element = $("#grid");
  cursor = null;
  #anchor = null;
  #painting = null;
  #sizeName = "bulk";

  /** `on` has `change()`, `open(photo)`, `confirm(photos)` and `name(photos)`. */
  constructor(on) {
    this.on = on;
    new ResizeObserver(() => this.#layOut()).observe(this.element);
    this.element.onscroll = () => on.change();
    this.element.addEventListener("load", () => on.change(), true);
    this.element.onpointerdown = (event) => this.#press(event);
    this.element.onpointerover = (event) => this.#drag(event);
    this.element.onclick = (event) => this.#click(event);
    this.element.ondblclick = (event) => this.#tileOf(event) && on.open(this.#tileOf(event).photo);
  }

  get tiles() {
    return [...this.element.querySelectorAll(".tile")];
  }

  get photos() {
    return this.tiles.map((tile) => tile.photo);
  }

  get picked() {
    return [...this.element.querySelectorAll('[aria-selected="true"]')].map((tile) => tile.photo);
  }

  /** What an answer applies to. */
  get targets() {
    return this.picked.length ? this.picked : this.cursor ? [this.cursor.photo] : [];
  }

  /** The photos that have loaded and can be seen nearly whole. No others are answered in bulk. */
  get onScreen() {
    const frame = this.element.getBoundingClientRect();
    const seen = (tile) => {
      const { top, bottom, height } = tile.getBoundingClientRect();
      return Math.min(bottom, frame.bottom) - Math.max(top, frame.top) > 0.85 * height;
    };
    return this.tiles.filter((tile) => tile.firstChild.naturalWidth && seen(tile)).map((tile) => tile.photo);
  }

  /** The photos on screen of a group, by default the cursor's. */
  group(tiles = this.cursor?.parentElement) {
    const photos = [...(tiles?.children ?? [])].map((tile) => tile.photo);
    return this.onScreen.filter((photo) => photos.includes(photo));
  }

  /** The photos further down than the person has looked, which may be swapped unnoticed. */
  get unseen() {
    const { bottom } = this.element.getBoundingClientRect();
    const below = (tile) => tile.ariaSelected !== "true" && tile.getBoundingClientRect().top > bottom;
    return this.tiles.filter(below).map((tile) => tile.photo);
  }

  /** Empty the grid, for photos that are answered `single` or in `bulk`. */
  clear(sizeName) {
    this.#sizeName = sizeName;
    this.element.replaceChildren();
    this.element.scrollTop = 0;
    this.cursor = this.#anchor = null;
  }

  append(groups) {
    for (const group of groups) {
      const name = key([group.kind, group.node]);
      const last = this.element.lastElementChild;
      const continues = last?.name === name && group.kind !== "cluster";
      const section = continues ? last : this.element.appendChild(this.#section(group));
      section.name = name;
      section.lastChild.append(...group.photos.map((photo) => this.#tile(photo, group)));
    }
    this.#layOut();
    this.#point(this.cursor ?? this.tiles[0]);
  }

  remove(photos) {
    const ids = new Set(photos.map((photo) => photo.id));
    const tiles = this.#inReadingOrder();
    const stays = (tile) => !ids.has(tile.photo.id);
    const next = tiles.slice(tiles.indexOf(this.cursor)).find(stays) ?? tiles.findLast(stays);
    for (const tile of tiles) if (!stays(tile)) tile.remove();
    this.#layOut();
    this.#point(next);
  }

  /** Move the cursor by a column or a row. With `extend`, pick out all that it passes. */
  move(columns, rows, extend) {
    if (!this.cursor) return;
    const tiles = this.#inReadingOrder();
    let next = tiles[tiles.indexOf(this.cursor) + columns];
    if (rows) {
      const from = this.cursor.getBoundingClientRect();
      const distance = (tile) => {
        const { top, left } = tile.getBoundingClientRect();
        const ahead = (top - from.top) * rows;
        return ahead > 1 ? ahead * 100 + Math.abs(left - from.left) : Infinity;
      };
      next = tiles.reduce((best, tile) => (distance(tile) < distance(best) ? tile : best), this.cursor);
    }
    if (!next) return;
    if (extend) this.#pickRange(this.cursor, next);
    this.#point(next);
    next.scrollIntoView({ block: "nearest" });
  }

  toggle(tile = this.cursor) {
    if (!tile) return;
    tile.ariaSelected = tile.ariaSelected !== "true";
    this.#point((this.#anchor = tile));
  }

  pick(photos) {
    for (const tile of this.tiles) tile.ariaSelected = photos.includes(tile.photo);
    this.on.change();
  }

  /** Put the cursor on a photo, if it is in the grid. */
  show(id) {
    this.#point(this.tiles.find((tile) => tile.photo.id === id) ?? this.cursor);
    this.cursor?.scrollIntoView({ block: "nearest" });
  }

  resize(step) {
    localStorage[this.#sizeName] = Math.max(0, Math.min(SIZES.length - 1, this.#size + step));
    this.#layOut();
  }

  get #size() {
    return Number(localStorage[this.#sizeName] ?? FIRST_SIZE[this.#sizeName]);
  }

  #section({ kind, node }) {
    const [title, remark] = HEADINGS[kind] ?? [node.at(-1), spell(node.slice(0, -1))];
    const tiles = h("div.tiles");
    const button = (action, name, text) =>
      h("button.plain.small", { tabindex: -1, title: text, onclick: () => action(this.group(tiles)) }, icon(name), h("span", {}, text));
    const proposal = kind === "proposed" || kind === "suspect";
    const header = h(
      "header",
      { title: node && spell(node) },
      h("b.clip", {}, title),
      h("span.muted.clip", { "data-remark": { labelled: "labelled", proposed: remark || "proposed" }[kind] ?? remark }),
      (node || kind === "cluster") && button(this.on.name, "tag", "Label group"),
      proposal && button(this.on.confirm, "check", kind === "suspect" ? "Keep" : "Confirm"),
    );
    return h(node ? "section.group" : "section.group.blind", { role: "group", "aria-label": title }, header, tiles);
  }

  #tile(photo, { kind, node }) {
    photo.offer = kind === "proposed" || kind === "suspect" ? node : null;
    const badge = {
      proposed: () => h(photo.confidence < 0.6 ? "span.badge.low" : "span.badge", {}, chance(photo.confidence)),
      suspect: () => photo.candidates[0] && h("span.badge.low.clip", {}, `${photo.candidates[0].node.at(-1)}?`),
      unreadable: () => h("span.badge.clip", {}, photo.name),
    }[kind];
    const onerror = () => tile.classList.add("broken");
    const tile = h(
      "div.tile",
      { id: `photo-${photo.id}`, role: "option", "aria-selected": false, title: photo.name },
      h("img", { loading: "lazy", decoding: "async", alt: photo.name, onerror, src: `photos/${photo.id}/small` }),
      badge?.(),
      icon("minus", "mark"),
      icon("open", "zoom"),
    );
    tile.photo = photo;
    return tile;
  }

  /** A group is as wide as its photos, so that small groups share a row. */
  #layOut() {
    const columns = Math.max(2, Math.floor((this.element.clientWidth - 42) / (SIZES[this.#size] + 6)));
    this.element.style.setProperty("--span", columns);
    for (const section of [...this.element.children]) {
      const count = section.lastChild.childElementCount;
      if (!count) section.remove();
      section.style.setProperty("--span", Math.min(count, columns));
      const remark = section.querySelector("[data-remark]");
      remark.textContent = [number(count), remark.dataset.remark].filter(Boolean).join(" · ");
    }
    this.on.change();
  }

  #inReadingOrder() {
    const places = this.tiles.map((tile) => [tile, tile.getBoundingClientRect()]);
    return places.sort(([, a], [, b]) => Math.round(a.top - b.top) || a.left - b.left).map(([tile]) => tile);
  }

  #point(tile) {
    this.cursor?.classList.remove("cursor");
    this.cursor = tile ?? null;
    this.cursor?.classList.add("cursor");
    this.element.setAttribute("aria-activedescendant", this.cursor?.id ?? "");
    this.on.change();
  }

  #pickRange(from, to) {
    const tiles = this.#inReadingOrder();
    const [start, end] = [tiles.indexOf(from), tiles.indexOf(to)].sort((a, b) => a - b);
    for (const tile of tiles.slice(start, end + 1)) tile.ariaSelected = true;
  }

  #tileOf = (event) => event.target.closest(".tile");

  // A mouse picks as it goes down, so that a drag paints. A finger picks by a tap, and drags to scroll.
  #press(event) {
    const tile = this.#tileOf(event);
    this.#painting = null;
    if (!tile || event.pointerType !== "mouse" || event.button || event.target.closest(".zoom")) return;
    if (event.shiftKey && this.#anchor?.isConnected) {
      this.#pickRange(this.#anchor, tile);
      this.#point(tile);
    } else this.toggle(tile);
    this.#painting = tile.ariaSelected;
  }

  #drag(event) {
    const tile = this.#tileOf(event);
    if (event.buttons !== 1) this.#painting = null;
    if (!tile || !this.#painting) return;
    tile.ariaSelected = this.#painting;
    this.#point(tile);
  }

  #click(event) {
    const tile = this.#tileOf(event);
    if (event.target.closest(".zoom")) this.on.open(tile.photo);
    else if (tile && !this.#painting) this.toggle(tile);
  }
}
