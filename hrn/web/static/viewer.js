// One photo, large: zoom, heat map, candidates, labelled neighbours and its observation.

import { call, inTurn } from "./api.js";
import { $, bar, chance, h, kbd, put, spell, thumbnail, toast } from "./dom.js";

const MOST_ZOOM = 16;
const [dialog, stage, heat] = [$("#viewer"), $("#stage"), $("#heat")];

export class Viewer {
  /** The photo on show. */
  photo = null;
  #view = { scale: 1, x: 0, y: 0 };
  #pointers = new Map();

  /** `step(by)` shows the next or the previous photo of the grid. */
  constructor(step) {
    for (const button of dialog.querySelectorAll("[data-step]")) button.onclick = () => step(+button.dataset.step);
    for (const button of dialog.querySelectorAll("[data-zoom]")) button.onclick = () => this.zoom(+button.dataset.zoom);
    $("#heat-button").onclick = () => this.toggleHeat();
    heat.onload = heat.onerror = ({ type }) => {
      stage.ariaBusy = false;
      heat.hidden = type === "error" || !this.#heated;
      if (type === "error") toast("There is no heat map of this photo yet.");
    };
    stage.ondblclick = (event) => this.zoom(this.#view.scale > 1 ? 0 : 3, event);
    stage.onwheel = (event) => {
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / 400), event);
    };
    stage.onpointerdown = (event) => {
      stage.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, event);
    };
    stage.onpointermove = (event) => this.#drag(event);
    stage.onpointerup = stage.onpointercancel = (event) => this.#pointers.delete(event.pointerId);
  }

  get isOpen() {
    return dialog.open;
  }

  get #heated() {
    return $("#heat-button").ariaPressed === "true";
  }

  close = () => dialog.close();

  async open(photo) {
    this.photo = photo;
    Object.assign($("#large"), { src: `photos/${photo.id}/large`, alt: photo.name });
    this.zoom(0);
    this.#loadHeat();
    this.#describe(photo);
    if (!dialog.open) dialog.showModal();
    dialog.focus();
    const details = await inTurn(() => call(`photos/${photo.id}`)).catch((error) => toast(error.message, true));
    if (details && this.photo === photo) this.#describe(photo, details);
  }

  toggleHeat() {
    $("#heat-button").ariaPressed = !this.#heated;
    this.#loadHeat();
  }

  /** Zoom by a factor, about a pointer or the middle. */
  zoom(factor, pointer) {
    const { left, top, width, height } = stage.getBoundingClientRect();
    const [x, y] = pointer ? [pointer.clientX - left - width / 2, pointer.clientY - top - height / 2] : [0, 0];
    const view = this.#view;
    const change = Math.max(1, Math.min(MOST_ZOOM, view.scale * factor)) / view.scale;
    view.scale *= change;
    this.pan((view.x - x) * (change - 1), (view.y - y) * (change - 1));
  }

  pan(right, down) {
    const view = this.#view;
    const within = (shift, side) => Math.max(-side, Math.min(side, shift));
    view.x = within(view.x + right, ((view.scale - 1) * stage.clientWidth) / 2);
    view.y = within(view.y + down, ((view.scale - 1) * stage.clientHeight) / 2);
    $("#canvas").style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
  }

  #drag(event) {
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    const other = [...this.#pointers.values()].find((pointer) => pointer !== before);
    const apart = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
    if (other) this.zoom(apart(event) / apart(before), other);
    else this.pan(event.clientX - before.clientX, event.clientY - before.clientY);
    this.#pointers.set(event.pointerId, event);
  }

  #loadHeat() {
    heat.hidden = true;
    stage.ariaBusy = this.#heated;
    if (this.#heated) heat.src = `photos/${this.photo.id}/heat?${this.photo.seen}`;
  }

  #describe(photo, { neighbours = [], observation = [], columns = [], error } = {}) {
    const section = (title, items, content) => items.length > 0 && [h("h3", {}, title), content];
    const candidate = ({ node, probability }, index) =>
      h(
        "button.chance",
        { "data-command": `take${index + 1}`, title: spell(node) },
        kbd(`${index + 1}`),
        h("span.clip", {}, node.at(-1)),
        h("span.muted", {}, chance(probability)),
        bar(probability),
      );
    const small = (other) =>
      h(
        "button.plain",
        { title: other.label ? spell(other.label) : other.name, onclick: () => this.open(other) },
        thumbnail(other.id),
        h("span.clip", {}, other.label?.at(-1) ?? "no label"),
      );
    const button = (command, text, shortcut) => h("button.small", { "data-command": command }, text, kbd(shortcut));
    const facts = [["file", photo.name], ...columns];
    put(
      $("#about"),
      h("h2", {}, photo.label?.at(-1) ?? "No label yet"),
      h("p.muted", {}, [spell(photo.label?.slice(0, -1) ?? []), photo.unsure && "not sure"].filter(Boolean).join(" · ")),
      error && h("p.note.bad", {}, error),
      h("div.buttons", {}, button("label", "Label", "L"), button("unsure", "Not sure", "U"), button("empty", "Not a subject", "X")),
      section("Looks like", photo.candidates, photo.candidates.map(candidate)),
      section("Nearest labelled photos", neighbours, h("div.strip", {}, neighbours.map(small))),
      section("Same observation", observation, h("div.strip", {}, observation.map(small))),
      section("Details", facts, h("dl", {}, facts.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]))),
    );
  }
}
