// The type-ahead: choose a node at any rank, or make a new one.

import { $, chance, h, icon, key, put, spell, thumbnail } from "./dom.js";

const MOST_SHOWN = 40;
const [dialog, input, list] = [$("#picker"), $("#picker-input"), $("#picker-list")];

/** A name without case, accents, or the marks that stand in for spaces. */
const fold = (name) =>
  name.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_/-]+/g, " ").trim();

/** Lower is better: the whole name, its start, starts of its words, its middle, then its ancestors. */
function rank(folded, query) {
  const name = folded.at(-1);
  const starts = (text) => query.split(" ").every((word) => ` ${text}`.includes(` ${word}`));
  return [name === query, name.startsWith(query), starts(name), name.includes(query), starts(folded.join(" "))]
    .indexOf(true);
}

function search(text, { nodes, suggested = [], create, near = [], extra = [] }) {
  // A ">" that closes a bracket is part of a name.
  const names = text.split(/(?<!<[^<>]*)>|›|\s>/).map((name) => name.trim().replace(/\s+/g, " "));
  const typed = names.pop();
  const [query, above] = [fold(typed), names.filter(Boolean)];
  const wanted = key(above.map(fold));
  for (const node of nodes) node.folded ??= node.path.map(fold);
  const exact = nodes.filter((node) => key(node.folded) === wanted);
  const ending = nodes.filter((node) => above.length && key(node.folded.slice(-above.length)) === wanted);
  const parents = exact.length ? exact : ending;
  const inside = (node) => (parent) =>
    node.path.length > parent.path.length && parent.path.every((name, level) => name === node.path[level]);

  const favoured = (node) => {
    const place = suggested.findIndex((candidate) => key(candidate.node) === key(node.path));
    return place < 0 ? suggested.length : place;
  };
  const found = nodes
    .filter((node) => !above.length || parents.some(inside(node)))
    .map((node) => ({ path: node.path, rank: query ? rank(node.folded, query) : 0, place: favoured(node) }))
    .filter((option) => option.rank >= 0)
    .sort((a, b) => a.rank - b.rank || a.place - b.place || a.path.length - b.path.length)
    .slice(0, MOST_SHOWN)
    .map(({ path, place }) => ({ path, probability: suggested[place]?.probability }));

  const homes = parents.length ? parents.map((node) => node.path) : above.length ? [above] : [near, []];
  const taken = new Set(nodes.map((node) => key(node.folded)));
  const made = [...new Map(homes.map((home) => [key(home), [...home, typed]])).values()]
    .filter((path) => create && query && !taken.has(key(path.map(fold))))
    .map((path) => ({ path, isNew: true }));
  const others = extra.filter((option) => !above.length && fold(option.text).includes(query));
  return create === "only" ? [...made, ...found] : [...others, ...found, ...made];
}

function row({ path, isNew, probability, text }, index) {
  const place = isNew && (path.length > 1 ? `new, in ${spell(path.slice(0, -1))}` : "new, at the top");
  return h(
    "div.row",
    { role: "option", id: `option-${index}` },
    isNew && icon("plus"),
    h("b.clip", {}, text ?? path.at(-1)),
    h("span.muted.clip", {}, place || (path && spell(path.slice(0, -1)))),
    probability != null && h("span.count", {}, chance(probability)),
  );
}

/**
 * Ask for a node. Resolves to `{path, isNew}`, to one of `extra`, or to null.
 * `create` offers new nodes, first in `near`. With `plain`, resolves to `{text}` as typed.
 */
export function pick(settings) {
  const { promise, resolve } = Promise.withResolvers();
  let [options, current] = [[], 0];
  const finish = (choice) => {
    dialog.close();
    resolve(choice);
  };
  const highlight = (index) => {
    current = (index + options.length) % options.length || 0;
    for (const [place, element] of [...list.children].entries()) element.ariaSelected = place === current;
    list.children[current]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", `option-${current}`);
  };
  input.oninput = () => {
    options = settings.plain ? [] : search(input.value, settings);
    put(list, options.map(row));
    highlight(0);
  };
  input.onkeydown = (event) => {
    const option = settings.plain ? { text: input.value.trim() } : options[current];
    if (event.isComposing) return;
    if (event.key === "ArrowDown") highlight(current + 1);
    else if (event.key === "ArrowUp") highlight(current - 1);
    else if (event.key === "Enter" && option) finish(option);
    else if (event.key === "Tab" && option?.path) {
      input.value = `${option.path.join(" > ")} > `;
      input.oninput();
    } else return;
    event.preventDefault();
    event.stopPropagation();
  };
  list.onclick = (event) => {
    const option = options[[...list.children].indexOf(event.target.closest(".row"))];
    if (option) finish(option);
  };
  dialog.onclose = () => dialog.open || resolve(null);

  const photos = settings.photos?.slice(0, 5) ?? [];
  put($("#picker-title"), h("span", {}, settings.title), photos.map((photo) => thumbnail(photo.id)));
  $("#picker-hint").hidden = !settings.create;
  input.placeholder = settings.nodes?.length ? "Type a name, at any rank" : "Type a name";
  input.value = settings.value ?? "";
  dialog.showModal();
  input.select();
  input.oninput();
  return promise;
}
