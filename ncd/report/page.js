// The table of detectors. Names reach the page only as text nodes, never as markup.

const PAGE_ROWS = 15;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const cells = data.columns;
const everyRow = cells.unit.map((_, row) => row);

const layerOf = (row) => data.layers[cells.layer[row]];
const conceptOf = (row) => data.concepts[cells.concept[row]];
const sideOf = (row) => (cells.sign[row] > 0 ? "presence" : "absence");
const neuronKey = (row) => cells.unit[row] * data.layers.length + cells.layer[row];
const isSigned = !byId("sign").hidden;
// Overlaps are small, so they get another decimal.
const decimal = (value) => (value === null ? "–" : value.toFixed(isSigned ? 2 : 3).replace(/^-(?=[0.]+$)/, "").replace("-", "−"));
const whole = (value) => value.toLocaleString("en");
const folded = (text) => text.normalize("NFC").toLowerCase();

// Profiles and top samples are stored once per neuron, in the order of its first row.
const neuronPlaces = new Map();
for (const key of everyRow.map(neuronKey)) {
  if (!neuronPlaces.has(key)) neuronPlaces.set(key, neuronPlaces.size);
}

const columns = [
  { name: "layer", title: "Layer", text: (row) => data.labels[cells.layer[row]] },
  { name: "unit", title: "Unit", style: () => "number", text: (row) => cells.unit[row] },
  { name: "concept", title: "Concept", text: conceptOf },
  { name: "sign", title: "Detects", style: (row) => (cells.sign[row] > 0 ? "present" : "absent"), text: sideOf },
  { name: "score", title: "Score", signed: true },
  { name: "stability", title: "Stability" },
  { name: "held_out_score", title: "Held out", signed: true },
  { name: "confirmed", title: "Confirmed", text: (row) => (cells.confirmed[row] ? "yes" : "no") },
]
  .filter((column) => column.name in cells && (isSigned || column.name !== "sign"))
  .map((column) =>
    column.text
      ? { style: () => "", ...column }
      : { falling: true, style: () => "number", text: (row) => decimal(cells[column.name][row]), ...column },
  );

const state = { column: columns.find((each) => each.name === "score"), falling: true, rows: [], page: 0, chosen: undefined };

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function sortKey(row) {
  const value = cells[state.column.name][row];
  if (value === null) return Infinity;
  return value * (state.column.signed ? cells.sign[row] : 1) * (state.falling ? -1 : 1);
}

function refresh() {
  const words = folded(byId("search").value).split(/\s+/).filter(Boolean);
  const [layers, concepts] = [data.layers.map(folded), data.concepts.map(folded)];
  const filters = ["layer", "concept", "sign"]
    .filter((name) => byId(name).value !== "")
    .map((name) => [cells[name], Number(byId(name).value)]);
  const matches = (row, word) =>
    layers[cells.layer[row]].includes(word) ||
    concepts[cells.concept[row]].includes(word) ||
    String(cells.unit[row]) === word ||
    sideOf(row) === word;
  const keys = everyRow.map(sortKey);
  state.rows = everyRow
    .filter((row) => filters.every(([values, wanted]) => values[row] === wanted))
    .filter((row) => words.every((word) => matches(row, word)))
    .sort((a, b) => keys[a] - keys[b] || Math.abs(cells.score[b]) - Math.abs(cells.score[a]));
  for (const column of columns) {
    column.heading.ariaSort = column !== state.column ? null : state.falling ? "descending" : "ascending";
  }
  turnTo(0);
}

function turnTo(page) {
  state.page = page;
  const first = page * PAGE_ROWS;
  const rows = state.rows.slice(first, first + PAGE_ROWS);
  byId("list").tBodies[0].replaceChildren(...rows.map(tableRow));
  byId("count").textContent = rows.length
    ? `${whole(first + 1)}–${whole(first + rows.length)} of ${whole(state.rows.length)}`
    : "No detector matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE_ROWS >= state.rows.length;
  byId("export").disabled = !rows.length;
  choose(rows.includes(state.chosen) ? state.chosen : rows[0]);
}

function tableRow(row) {
  const line = element("tr", "", ...columns.map((column) => element("td", column.style(row), column.text(row))));
  line.dataset.row = row;
  line.tabIndex = 0;
  line.ariaCurrent = String(row === state.chosen);
  line.onclick = () => {
    choose(row);
    const isBelow = byId("detail").offsetTop > byId("count").offsetTop;
    if (isBelow) byId("detail").scrollIntoView({ block: "nearest" });
  };
  line.onkeydown = (event) => {
    const target = { Enter: line, " ": line, ArrowDown: line.nextSibling, ArrowUp: line.previousSibling }[event.key];
    if (!target) return;
    event.preventDefault();
    target.focus();
    choose(Number(target.dataset.row));
  };
  return line;
}

function detected(row) {
  if (!isSigned) return conceptOf(row);
  const isReal = data.kinds?.[cells.concept[row]] === "real";
  return `${isReal ? (cells.sign[row] > 0 ? "high values" : "low values") : `the ${sideOf(row)}`} of ${conceptOf(row)}`;
}

function choose(row) {
  state.chosen = row;
  for (const line of byId("list").tBodies[0].rows) line.ariaCurrent = String(Number(line.dataset.row) === row);
  byId("detail").hidden = row === undefined;
  if (row === undefined) return;
  const place = neuronPlaces.get(neuronKey(row));
  byId("detail").replaceChildren(
    element("h3", "", `Layer ${layerOf(row)}, unit ${cells.unit[row]}`),
    element("p", "quiet", `Detects ${detected(row)}, with a score of ${decimal(cells.score[row])}.`),
    ...(data.scores ? strongest(data.scores[place], row) : profile(data.medians[place], data.sides[cells.concept[row]])),
    ...(data.top ? topSamples(data.top.neurons[place], cells.concept[row]) : []),
  );
}

// As in ncd.tables.write_csv, an apostrophe keeps a spreadsheet from running a name as a formula,
// and control characters are spelled out.
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const spelled = (character) => `<U+${character.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}>`;
  const text = (/^'*\s*[=+\-@]/.test(value) ? "'" + value : value).replace(
    /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|<(?=U\+[0-9A-F]{4}>)/g,
    spelled,
  );
  return `"${text.replaceAll('"', '""')}"`;
}

function saveCsv() {
  const numbers = [...new Set(["sign", ...columns.map((column) => column.name).slice(3)])];
  const lines = state.rows.map((row) =>
    [layerOf(row), cells.unit[row], data.families[cells.concept[row]], conceptOf(row), ...numbers.map((name) => cells[name][row])]
      .map(csvCell)
      .join(","),
  );
  const header = ["layer", "unit", "family", "concept", ...numbers].join(",");
  const file = new Blob(["\ufeff", header, "\n", lines.join("\n"), "\n"], { type: "text/csv" });
  Object.assign(element("a", ""), { href: URL.createObjectURL(file), download: "detectors.csv" }).click();
}

for (const column of columns) {
  const button = element("button", "", column.title);
  button.onclick = () => {
    state.falling = state.column === column ? !state.falling : Boolean(column.falling);
    state.column = column;
    refresh();
  };
  column.heading = element("th", column.style(0) === "number" ? "number" : "", button);
  byId("list").tHead.rows[0].append(column.heading);
}
data.labels.forEach((name, index) => byId("layer").add(new Option(name, index)));
data.concepts.forEach((name, index) => byId("concept").add(new Option(name, index)));
for (const id of ["search", "layer", "concept", "sign"]) byId(id).oninput = refresh;
byId("previous").onclick = () => turnTo(state.page - 1);
byId("next").onclick = () => turnTo(state.page + 1);
byId("export").onclick = saveCsv;
refresh();
