// The list of cases, which also decides what the previous and the next case are.

import {
  badge,
  byId,
  element,
  fixed,
  link,
  outcome,
  position,
  probability,
  run,
  truth,
} from "viewer/common.js";

const MOST_PRINTED = 100;
const OUTCOMES = ["Failed", "Missed", "False positive", "Flagged", "Not flagged"];
const FILTERS = {
  All: () => true,
  Flagged: (entry) => entry.flagged,
  "Not flagged": (entry) => entry.flagged === false,
  Missed: (entry) => outcome(entry) === "Missed",
  "False positive": (entry) => outcome(entry) === "False positive",
  Failed: (entry) => outcome(entry) === "Failed",
};

const number = (title, value, digits) => ({
  title,
  value,
  show: (entry) => fixed(value(entry), digits),
  kind: "number",
});
const score = (title, name, threshold) => ({
  title,
  value: (entry) => entry[name],
  show: (entry) => probability(entry[name], threshold),
  kind: "number",
});
const COLUMNS = [
  {
    title: "Case",
    value: (entry) => entry.id,
    show: (entry) => element("a", { href: link(entry) }, entry.id),
  },
  { title: "Result", value: (entry) => OUTCOMES.indexOf(outcome(entry)), show: badge },
  score("Score", "score", run.threshold),
  score("Before refinement", "bare_score", run.bare_threshold),
  number("Findings", (entry) => entry.count, 0),
  {
    title: "First finding",
    value: (entry) => entry.failure ?? (entry.first && position(entry.first)),
    kind: "words",
  },
  number("Diameter, mm", (entry) => entry.first?.diameter_mm, 0),
  number("Gland, mL", (entry) => entry.gland_ml, 0),
  number("PSA density", (entry) => entry.psa_density, 2),
  { title: "Reference", value: (entry) => truth(entry) || null, kind: "words" },
].filter((column) => run.cases.some((entry) => column.value(entry) != null));

const view = { filter: "All", column: COLUMNS[0], descending: false };
const collator = new Intl.Collator("en", { numeric: true });
const rows = new Map();

function searched(entry) {
  const text = [entry.id, entry.failure, entry.first && position(entry.first)].join(" ").toLowerCase();
  const words = byId("search").value.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word));
}

function compare(first, second) {
  const [a, b] = [first, second].map(view.column.value);
  if (a == null || b == null) return (a == null) - (b == null);
  return (typeof a === "string" ? collator.compare(a, b) : a - b) * (view.descending ? -1 : 1);
}

/** The cases that pass the search and the filter, in the chosen order. */
export const listed = () => run.cases.filter(FILTERS[view.filter]).filter(searched).sort(compare);

function row(entry) {
  if (!rows.has(entry)) {
    const cell = ({ show, value, kind = "" }) => element("td", { className: kind }, (show ?? value)(entry));
    rows.set(entry, element("tr", { onclick: () => location.assign(link(entry)) }, COLUMNS.map(cell)));
  }
  return rows.get(entry);
}

function choose(changes) {
  Object.assign(view, changes);
  showList();
}

const filters = Object.entries(FILTERS).map(([filter, passes]) => {
  const count = run.cases.filter(passes).length;
  const properties = { name: filter, disabled: !count, onclick: () => choose({ filter }) };
  return element("button", properties, `${filter} `, element("b", {}, count));
});
const headings = COLUMNS.map((column) => {
  const onclick = () =>
    choose({ column, descending: view.column === column ? !view.descending : column.kind === "number" });
  return element("th", { className: column.kind ?? "" }, element("button", { onclick }, column.title));
});
byId("filters").append(...filters);
byId("cases").tHead.append(element("tr", {}, headings));
byId("search").oninput = showList;

export function showList() {
  const entries = listed();
  const order = view.descending ? "descending" : "ascending";
  for (const button of filters) button.ariaPressed = button.name === view.filter;
  for (const [index, heading] of headings.entries())
    heading.ariaSort = COLUMNS[index] === view.column ? order : null;
  byId("cases").tBodies[0].replaceChildren(...entries.map(row));
  byId("list-message").textContent = entries.length ? "" : "No case matches.";
  Object.assign(byId("print-all"), {
    textContent: `Print ${entries.length} ${entries.length === 1 ? "case" : "cases"}`,
    title: `A page for each listed case, up to ${MOST_PRINTED} at a time`,
    disabled: !entries.length || entries.length > MOST_PRINTED,
  });
}
