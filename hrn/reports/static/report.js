// Sorts and filters the table of nodes. Every row is in the page, and few are laid out at a time.
const table = document.querySelector("#nodes");
const [search, level, count, more] = ["search", "level", "count", "more"].map((id) => document.getElementById(id));
const body = table.tBodies[0];
const headers = [...table.tHead.rows[0].cells];
const pageSize = Number(table.dataset.pageSize);
const collator = new Intl.Collator(undefined, { numeric: true });
const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replaceAll("_", " ");

const inTreeOrder = [...body.rows].map((row) => {
  const [name, above] = row.cells[0].children;
  return { row, path: plain(`${above.textContent} ${name.textContent}`) };
});
let sorted = inTreeOrder;
let limit = pageSize;

function show() {
  const words = plain(search.value).split(/[\s>]+/);
  const matching = sorted.filter(({ row, path }) =>
    (!level.value || row.dataset.kinds.split(" ").includes(level.value)) && words.every((word) => path.includes(word)));
  const rows = document.createDocumentFragment();
  for (const { row } of matching.slice(0, limit)) {
    row.hidden = false;
    rows.append(row);
  }
  const shown = rows.childElementCount;
  body.replaceChildren(rows);
  count.textContent = matching.length ? `${shown.toLocaleString()} of ${matching.length.toLocaleString()} rows` : "No name matches";
  more.hidden = shown === matching.length;
}

function showFromTop() {
  limit = pageSize;
  show();
}

// A click sorts upwards, the next downwards, and the third restores the tree's order.
function sortBy(header) {
  const direction = { ascending: "descending", descending: null, none: "ascending" }[header.ariaSort ?? "none"];
  for (const other of headers) other.ariaSort = other === header ? direction : null;
  const sign = direction === "ascending" ? 1 : -1;
  const key = ({ row }) => {
    const cell = row.cells[header.cellIndex];
    return cell.dataset.value ?? cell.firstChild?.textContent ?? "";
  };
  const compare = header.classList.contains("text") ? collator.compare : (a, b) => a - b;
  const blanksLast = (a, b) => (a === "") - (b === "") || sign * compare(a, b);
  sorted = direction
    ? inTreeOrder.map((entry) => [key(entry), entry]).sort(([a], [b]) => blanksLast(a, b)).map(([, entry]) => entry)
    : inTreeOrder;
  showFromTop();
}

for (const header of headers) header.addEventListener("click", () => sortBy(header));
search.addEventListener("input", showFromTop);
level.addEventListener("change", showFromTop);
more.addEventListener("click", () => {
  limit *= 4;
  show();
});
for (const filters of document.querySelectorAll(".filters")) filters.hidden = false;
show();
