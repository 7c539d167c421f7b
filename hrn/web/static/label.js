// The labelling page: its views, its commands and their keys, and keeping in step with hrn.

import { Offline, call, inTurn } from "./api.js";
import { $, bar, counted, h, icon, kbd, key, number, onChange, put, spell, toast } from "./dom.js";
import { Grid } from "./grid.js";
import { showModel, showProgress, tryPhoto } from "./model.js";
import { pick } from "./picker.js";
import { Tree } from "./tree.js";
import { Viewer } from "./viewer.js";

const NOT_A_SUBJECT = ["not a subject"];
const POLL_MILLISECONDS = 200;
const VIEWS = {
  next: {
    title: "Label next",
    hint: "The photos that teach the most. Answer at any rank that you are sure of.",
    size: "single",
    empty: ["Nothing left to ask", "Every photo has an answer."],
  },
  confirm: {
    title: "Confirm proposals",
    hint: "Pick out the photos that do not belong, then confirm the rest of the screen.",
    empty: ["Nothing left to confirm", "Every photo has an answer."],
  },
  suspects: {
    title: "Suspects",
    hint: "Labels that are probably wrong, the most doubtful first.",
    size: "single",
    empty: ["No label looks wrong", "Each label is checked against the others as you go."],
  },
  unknown: {
    title: "Unlike anything known",
    hint: "Far from every labelled photo: new kinds, or nothing of interest.",
    empty: ["Nothing stands out", "Photos appear here when they resemble none of your labels."],
  },
  sample: {
    title: "Spot checks",
    hint: "Random photos that nothing is learned from. Answer them in order: each narrows the accuracy's interval.",
    size: "single",
    empty: ["No spot check is waiting", "About one photo in ten is drawn, if there are a hundred or more."],
  },
  unsure: {
    title: "Not sure",
    hint: "Set aside. They are not asked again until you label or clear them.",
    empty: ["Nothing is set aside", "Press U on a photo that you cannot tell."],
  },
  empty: {
    title: "Not a subject",
    hint: "Empty frames and the like. They are left out of training.",
    empty: ["No such photo yet", "Press X on an empty frame, and hrn proposes others like it."],
  },
  unreadable: {
    title: "Unreadable",
    hint: "These files cannot be opened, and are left out.",
    empty: ["Every photo can be read", ""],
  },
};

let status = null;
let offline = false;
let view = { name: "next", node: null };
/** What the grid was last filled from; null while the view is loading. */
let loaded = null;
let filling = false;
let unsaved = 0;
let lastLabel = null;
/** This tab's changes, by number. Taking one back is a change too, and taking that back is redo. */
const past = JSON.parse(sessionStorage[location.pathname] ?? '{"undo": [], "redo": []}');

const grid = new Grid({ change: drawSoon, open: openPhoto, confirm, name: labelAllBut });
const tree = new Tree((path) => go("node", path));
const viewer = new Viewer(step);

const targets = () => (viewer.isOpen ? [viewer.photo] : grid.targets);

// Views

function go(name, node) {
  const hash = `#${[name, ...(node ?? [])].map(encodeURIComponent).join("/")}`;
  if (location.hash !== hash) history.pushState(null, "", hash);
  route();
}

function route() {
  const [name, ...node] = location.hash.slice(1).split("/").map(decodeURIComponent);
  if (name === "node" && node.length) view = { name, node };
  else view = { name: Object.hasOwn(VIEWS, name) ? name : "next", node: null };
  document.body.classList.remove("menu");
  tree.mark(view.node);
  grid.element.focus();
  reload();
}

function reload() {
  view = { ...view };
  loaded = null;
  grid.clear(VIEWS[view.name]?.size ?? "bulk");
  drawSoon();
  return fill();
}

/** Bring in the newest proposals, without moving anything that the person is looking at. */
async function fill() {
  const asked = view;
  filling = true;
  try {
    await inTurn(async () => {
      if (view !== asked) return;
      const swapped = grid.unseen;
      const kept = grid.photos.filter((photo) => !swapped.includes(photo));
      const page = await call("view", { ...asked, shown: kept.map((photo) => photo.id) });
      if (view !== asked) return;
      // Meanwhile the person may have answered some of these, or scrolled to them.
      grid.remove(grid.unseen.filter((photo) => swapped.includes(photo)));
      const present = new Set([...swapped.filter((photo) => photo.answered), ...grid.photos].map((photo) => photo.id));
      for (const group of page.groups) group.photos = group.photos.filter((photo) => !present.has(photo.id));
      loaded = { more: page.more, stamp: page.stamp, since: kept.length ? (loaded?.since ?? page.learned) : page.learned };
      grid.append(page.groups);
    });
  } catch (error) {
    if (!(error instanceof Offline)) toast(error.message, true);
    loaded = { more: false, stamp: status?.stamp, since: status?.learned };
  } finally {
    filling = false;
    drawSoon();
  }
}

function openPhoto(photo) {
  grid.show(photo.id);
  viewer.open(photo);
}

function step(by) {
  grid.move(by, 0);
  if (grid.cursor) viewer.open(grid.cursor.photo);
}

// Changes

/** Send a change. It counts as saved only once hrn has it on disk. */
async function save(path, body, message) {
  unsaved += 1;
  drawSoon();
  try {
    await inTurn(async () => {
      const { change } = await call(path, body);
      if (change) Object.assign(past, { undo: [...past.undo, change], redo: [] });
    });
    toast(message);
    return true;
  } catch (error) {
    toast(`Not saved. ${error.message}`, true);
    viewer.close();
    if (!(error instanceof Offline)) reload();
    return false;
  } finally {
    unsaved -= 1;
    sessionStorage[location.pathname] = JSON.stringify(past);
    drawSoon();
  }
}

/** Answer photos, each with `[photo, verdict, node]`. They leave the grid at once. */
async function answer(verdicts, message, create = false) {
  if (!verdicts.length || offline) return;
  const photos = verdicts.map(([photo]) => Object.assign(photo, { answered: true }));
  grid.remove(photos);
  if (viewer.isOpen) grid.cursor ? viewer.open(grid.cursor.photo) : viewer.close();
  const answers = verdicts.map(([{ id, seen }, verdict, node]) => ({ id, seen, verdict, node }));
  const saved = await save("answers", { answers, create }, message);
  if (saved && create) await refreshTree();
}

function label(photos, path, create) {
  if (!path) return;
  lastLabel = path;
  answer(photos.map((photo) => [photo, "label", path]), `${counted(photos.length, "photo")}: ${spell(path)}`, create);
}

const mark = (verdict, text, photos = targets()) =>
  answer(photos.map((photo) => [photo, verdict, photo.offer]), `${counted(photos.length, "photo")}: ${text}`);

async function askLabel(photos) {
  if (!photos.length) return;
  const suggested = photos[0].candidates;
  const near = (photos[0].offer ?? suggested[0]?.node ?? []).slice(0, -1);
  const title = `Label ${counted(photos.length, "photo")}`;
  const choice = await pick({ title, photos, nodes: tree.nodes, suggested, near, create: true });
  // The next photo may need the new name before hrn has sent the tree again.
  if (choice?.isNew) tree.nodes.push({ path: choice.path, labelled: 0, proposed: 0 });
  label(photos, choice?.path, choice?.isNew);
}

function labelAllBut(photos) {
  const { picked } = grid;
  askLabel(photos.filter((photo) => !picked.includes(photo)));
}

/** Accept what `photos` are shown as. Those picked out come back under their next best proposal. */
function confirm(photos, exceptions = grid.picked) {
  const offered = photos.filter((photo) => photo.offer);
  const accepted = offered.filter((photo) => !exceptions.includes(photo));
  // A suspect that is picked out stays, to be given its right label.
  const rejected = view.name === "suspects" ? [] : offered.filter((photo) => exceptions.includes(photo));
  answer(
    [...accepted.map((photo) => [photo, "label", photo.offer]), ...rejected.map((photo) => [photo, "reject", photo.offer])],
    `${number(accepted.length)} confirmed${rejected.length ? `, ${number(rejected.length)} to be proposed anew` : ""}`,
  );
}

async function takeBack(from, to, message) {
  try {
    const done = await inTurn(async () => {
      if (!past[from].length) return null;
      const reply = await call("undo", { change: past[from].at(-1) }).catch((error) => {
        if (!(error instanceof Offline)) past[from].pop();
        throw error;
      });
      past[from].pop();
      past[to].push(reply.change);
      return reply;
    });
    if (!done) return;
    viewer.close();
    await refreshTree();
    if (view.node && !tree.find(view.node)) go("next");
    else await reload();
    grid.show(done.photos[0]);
    toast(message);
  } catch (error) {
    toast(error.message, true);
  } finally {
    sessionStorage[location.pathname] = JSON.stringify(past);
  }
}

async function editTree(node, to, message, then = to) {
  if (!(await save("tree", { node, to }, message))) return;
  await refreshTree();
  then.length ? go("node", then) : go("next");
}

/** Nodes outside the one on show, to which it could be moved. */
const elsewhere = () => tree.nodes.filter(({ path }) => key(path.slice(0, view.node.length)) !== key(view.node));

const treeEdits = {
  async add() {
    const value = view.node ? `${view.node.join(" > ")} > ` : "";
    const choosing = pick({ title: "Add a node", nodes: tree.nodes, create: "only", value });
    $("#picker-input").setSelectionRange(value.length, value.length);
    const choice = await choosing;
    if (choice?.isNew) editTree(null, choice.path, `Added ${spell(choice.path)}`);
    else if (choice) go("node", choice.path);
  },
  async rename() {
    const { node } = view;
    const choice = await pick({ title: `Rename ${spell(node)}`, plain: true, value: node.at(-1) });
    if (choice?.text) editTree(node, [...node.slice(0, -1), choice.text], `Renamed to ${choice.text}`);
  },
  async move() {
    const { node } = view;
    const extra = [{ text: "The top of the tree", path: [] }];
    const choice = await pick({ title: `Move ${node.at(-1)} into`, nodes: elsewhere(), create: true, extra });
    if (choice) editTree(node, [...choice.path, node.at(-1)], `Moved ${node.at(-1)}`);
  },
  async merge() {
    const { node } = view;
    const choice = await pick({ title: `Merge ${node.at(-1)} with`, nodes: elsewhere() });
    if (choice) editTree(node, choice.path, `Merged with ${choice.path.at(-1)}`);
  },
  remove() {
    const parent = view.node.slice(0, -1);
    const fate = parent.length ? `now ${parent.at(-1)}` : "unlabelled again";
    editTree(view.node, null, `Removed ${view.node.at(-1)}. Its photos are ${fate}.`, parent);
  },
};

// Commands

async function goTo() {
  const extra = Object.entries(VIEWS).map(([name, { title }]) => ({ text: title, name }));
  const choice = await pick({ title: "Go to a view or a node", nodes: tree.nodes, extra });
  if (choice) go(choice.name ?? "node", choice.path);
}

function turnView(by) {
  const names = [...$("#views").children].map((link) => link.hash.slice(1));
  go(names.at((names.indexOf(view.name) + by) % names.length));
}

const arrow = (right, down) => (event) => {
  if (!viewer.isOpen) grid.move(right, down, event.shiftKey);
  else if (right && !event.shiftKey) step(right);
  else viewer.pan(-80 * right, -80 * down);
};
const take = (place) => () => label(targets(), targets()[0]?.candidates[place]?.node);
const zoom = (by) => () => (viewer.isOpen ? viewer.zoom(1.5 ** by) : grid.resize(by));
const inGrid = (action) => () => viewer.isOpen || action();
const onNode = (action) => inGrid(() => view.node && action());
const sheet = (selector) => () => $(selector).open || $(selector).showModal();

/** Each command's action, its keys, and what the list of keys says and shows. */
const COMMANDS = {
  left: [arrow(-1, 0), "ArrowLeft Shift+ArrowLeft", "Move; with Shift, pick out as well", "← ↑ ↓ →"],
  right: [arrow(1, 0), "ArrowRight Shift+ArrowRight"],
  up: [arrow(0, -1), "ArrowUp Shift+ArrowUp"],
  down: [arrow(0, 1), "ArrowDown Shift+ArrowDown"],
  toggle: [inGrid(() => grid.toggle()), "Space", "Pick out, or put back"],
  pickGroup: [inGrid(() => grid.pick(grid.group())), "A", "Pick out the group"],
  pickScreen: [inGrid(() => grid.pick(grid.onScreen)), "Shift+A Ctrl+A", "Pick out the screen"],
  unpick: [() => (viewer.isOpen ? viewer.close() : (grid.pick([]), grid.element.focus())), "Escape", "Put all back; close", "Esc"],
  confirmScreen: [() => (viewer.isOpen ? confirm(targets(), []) : confirm(grid.onScreen)), "Enter", "Confirm the screen, but for those picked out"],
  confirm: [() => confirm(targets(), []), "C", "The proposal is right"],
  reject: [() => view.name === "suspects" || mark("reject", "to be proposed anew", targets().filter((photo) => photo.offer)), "N", "The proposal is wrong"],
  label: [() => askLabel(targets()), "L /", "Label, at any rank"],
  labelGroup: [inGrid(() => labelAllBut(grid.group())), "Shift+L", "Label the group, but for those picked out"],
  take1: [take(0), "1", "Take a candidate", "1 2 3"],
  take2: [take(1), "2"],
  take3: [take(2), "3"],
  again: [() => label(targets(), lastLabel), ".", "Give the last label again"],
  unsure: [() => mark("unsure", "not sure"), "U", "Not sure"],
  empty: [() => label(targets(), NOT_A_SUBJECT), "X", "Not a subject"],
  clear: [() => mark("clear", "cleared"), "Delete Backspace", "Clear the answer"],
  undo: [() => takeBack("undo", "redo", "Undone"), "Z Ctrl+Z", "Undo"],
  redo: [() => takeBack("redo", "undo", "Redone"), "Shift+Z Ctrl+Shift+Z Ctrl+Y", "Redo"],
  open: [() => (viewer.isOpen ? viewer.close() : grid.cursor && openPhoto(grid.cursor.photo)), "O", "Open the photo"],
  heat: [() => viewer.isOpen && viewer.toggleHeat(), "H", "Its heat map"],
  larger: [zoom(1), "+ =", "Zoom", "+ -"],
  smaller: [zoom(-1), "-"],
  reload: [inGrid(reload), "R", "Group by the newest proposals"],
  nextView: [inGrid(() => turnView(1)), "]", "Previous and next view", "[ ]"],
  previousView: [inGrid(() => turnView(-1)), "["],
  go: [inGrid(goTo), "G", "Go to a view or a node"],
  tree: [inGrid(() => (document.body.classList.add("menu"), tree.focus())), "T", "Walk the tree"],
  add: [inGrid(treeEdits.add), "Shift+N", "Add a node"],
  rename: [onNode(treeEdits.rename), "Shift+R F2", "Rename this node"],
  move: [onNode(treeEdits.move), "Shift+M", "Move this node"],
  merge: [onNode(treeEdits.merge), "Shift+J", "Merge this node with another"],
  remove: [onNode(treeEdits.remove), "Shift+D", "Remove this node"],
  model: [sheet("#model"), "M", "Accuracy, training and downloads"],
  help: [sheet("#help"), "?", "This list"],
  menu: [() => document.body.classList.toggle("menu"), ""],
};
const BY_KEY = new Map(Object.values(COMMANDS).flatMap(([run, keys]) => keys.split(" ").map((name) => [name, run])));

function onKey(event) {
  // Before the tree has come, a known name would be taken for a new one.
  if (!status || event.altKey || $("dialog[open]:not(#viewer)")) return;
  const name = event.key === " " ? "Space" : event.key.length === 1 ? event.key.toUpperCase() : event.key;
  if ((name === "Enter" || name === "Space") && event.target.closest("button, a")) return;
  // On many keyboards a digit or a sign needs Shift anyway.
  const shift = event.shiftKey && /^[A-Z]/.test(name) ? "Shift+" : "";
  const run = BY_KEY.get(`${event.ctrlKey || event.metaKey ? "Ctrl+" : ""}${shift}${name}`);
  if (!run) return;
  event.preventDefault();
  // A key that is held down must not answer photos that nobody has seen.
  if (!event.repeat || name.startsWith("Arrow")) run(event);
}

function onClick(event) {
  const button = event.target.closest("button, a");
  if (event.target.closest("main")) document.body.classList.remove("menu");
  if (!button) return;
  if (button.matches(".close")) button.closest("dialog").close();
  // After a click, Enter should confirm the screen, and not press that button again.
  if (event.detail && !$(".sheet[open], #picker[open]")) (viewer.isOpen ? $("#viewer") : grid.element).focus();
  COMMANDS[button.dataset.command]?.[0](event);
}

// Drawing

let drawing = false;
function drawSoon() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    drawing = false;
    drawBanner();
    if (!status) return;
    drawFrame();
    drawState();
    drawActions();
    showProgress(status);
    showModel(status);
    const outdated = loaded?.stamp !== status.stamp && !status.learning;
    const short = loaded?.more && grid.unseen.length < (view.name === "next" ? 1 : 30);
    if (loaded && !filling && !offline && !unsaved && (outdated || short)) fill();
  });
}

function drawBanner() {
  const { failure, reading } = status ?? {};
  const problem = offline
    ? "hrn is not answering. Everything saved so far is safe. If you stopped it, run hrn label again and open its new link."
    : failure;
  const banner = Object.assign($("#banner"), { hidden: !problem && !reading, className: problem ? "bad" : "" });
  document.body.classList.toggle("offline", offline);
  onChange(banner, [problem, reading], () =>
    problem
      ? [icon("unreadable"), problem]
      : reading && [
          h("span.spinner"),
          `Looking at the photos: ${number(reading.done)} of ${number(reading.total)}. You can label meanwhile.`,
          bar(reading.done / reading.total),
        ],
  );
}

function drawFrame() {
  const { name, out, counts } = status;
  document.title = `${name} · hrn label`;
  $("#name").textContent = name;
  onChange($("#saved"), [offline, unsaved > 0], () => (offline ? "Disconnected" : unsaved ? "Saving…" : `Saved in ${out}`));
  for (const stack of ["undo", "redo"]) $(`[data-command="${stack}"]`).disabled = !past[stack].length;
  onChange($("#views"), [counts, view.name], () =>
    Object.entries(VIEWS)
      .filter(([name]) => name !== "unreadable" || counts.unreadable)
      .map(([name, { title }]) =>
        h("a.row", { href: `#${name}`, "aria-current": name === view.name },
          icon(name), h("span.clip", {}, title), counts[name] && h("span.count", {}, number(counts[name]))),
      ),
  );
  const { labelled = 0, proposed = 0 } = tree.find(view.node) ?? {};
  const facts = [spell(view.node?.slice(0, -1) ?? []), `${number(labelled)} labelled`, `${number(proposed)} proposed`];
  $("#title h1").textContent = view.node?.at(-1) ?? VIEWS[view.name].title;
  $("#title p").textContent = view.node ? facts.filter(Boolean).join(" · ") : VIEWS[view.name].hint;
  const edits = { add: "Add inside", rename: "Rename", move: "Move", merge: "Merge", remove: "Remove" };
  onChange($("#tools"), view.name, () =>
    view.node && Object.entries(edits).map(([command, text]) => h("button.small", { "data-command": command }, text)),
  );
  $("#regroup").hidden = !loaded || loaded.since === status.learned || !["next", "confirm", "unknown"].includes(view.name);
}

function drawState() {
  const element = Object.assign($("#state"), { hidden: grid.cursor !== null || offline });
  const busy = !loaded || unsaved > 0 || status.learning || loaded.stamp !== status.stamp;
  const [title, text] = VIEWS[view.name]?.empty ?? ["No photo here yet", "Label one, and hrn proposes others like it."];
  const finished = view.name === "next" || view.name === "confirm";
  onChange(element, [busy, title], () =>
    busy
      ? [h("span.spinner"), h("p", {}, "Sorting the photos…")]
      : [
          icon(view.node ? "tag" : "check"),
          h("h2", {}, title),
          h("p", {}, text),
          finished && h("button.primary", { "data-command": "model" }, "Train a model"),
        ],
  );
}

function drawActions() {
  const { picked, targets: [first] } = grid;
  const candidates = first?.candidates.slice(0, 3).map(({ node }) => node) ?? [];
  const offered = grid.onScreen.filter((photo) => photo.offer);
  const accepted = offered.filter((photo) => !picked.includes(photo)).length;
  const button = (kind, command, text, shortcut, title) =>
    h(kind, { "data-command": command, title }, h("span.clip", {}, text), kbd(shortcut));
  const verb = view.name === "suspects" ? "Keep" : "Confirm";
  onChange($("#actions"), [picked.length, candidates, accepted, verb, !first], () =>
    first && [
      picked.length && button("button.picked", "unpick", `${number(picked.length)} picked out`, "Esc", "Put them back"),
      button(accepted ? "button" : "button.primary", "label", "Label", "L"),
      candidates.map((node, place) => button("button.candidate", `take${place + 1}`, node.at(-1), `${place + 1}`, spell(node))),
      button("button.plain", "unsure", "Not sure", "U"),
      button("button.plain", "empty", "Not a subject", "X"),
      h("span.gap"),
      accepted && button("button.primary", "confirmScreen",
        `${verb} ${accepted < offered.length ? `the other ${accepted}` : `${accepted} on screen`}`, "Enter"),
    ],
  );
}

// Keeping in step

async function refreshTree() {
  tree.update((await inTurn(() => call("tree"))).nodes);
  drawSoon();
}

async function poll() {
  try {
    const fresh = await call("status");
    if (fresh.stamp !== status?.stamp) await refreshTree();
    if (offline) reload();
    [status, offline] = [fresh, false];
  } catch (error) {
    offline = error instanceof Offline;
    if (!offline) toast(error.message, true);
  }
  drawSoon();
  setTimeout(poll, offline || document.hidden ? 10 * POLL_MILLISECONDS : POLL_MILLISECONDS);
}

for (const element of document.querySelectorAll("[data-icon]")) element.prepend(icon(element.dataset.icon));
put($("#help dl"), Object.values(COMMANDS).map(([, keys, text, shown]) =>
  text && h("div", {}, h("dt", {}, (shown?.split(" ") ?? keys.split(" ")[0].split("+")).map(kbd)), h("dd", {}, text)),
));
$("#drop input").onchange = ({ target }) => target.files[0] && tryPhoto(target.files[0]);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  if (!event.dataTransfer.files.length) return;
  sheet("#model")();
  if (status?.training.folder) tryPhoto(event.dataTransfer.files[0]);
  else toast("Train a model first, then drop the photo again.");
});
addEventListener("keydown", onKey);
addEventListener("click", onClick);
addEventListener("popstate", route);
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
route();
poll();
