// The address decides what is shown: `#case=ID` is a case, and anything else the list.

import { byId, link, load, run, UNREADABLE } from "viewer/common.js";
import { failure, heading } from "viewer/facts.js";
import { listed, showList } from "viewer/list.js";
import { read, readingAction, view } from "viewer/reading.js";
import { sheet } from "viewer/sheet.js";

const title = document.title;
let open = {};
let listScrolledTo = 0;

function showNeighbours(entry) {
  const cases = listed();
  const index = cases.indexOf(entry);
  byId("place").textContent = index < 0 ? "" : `${index + 1} of ${cases.length}`;
  for (const [id, neighbour] of Object.entries({ previous: cases[index - 1], next: cases[index + 1] })) {
    if (neighbour) byId(id).href = link(neighbour);
    else byId(id).removeAttribute("href");
  }
}

async function route() {
  // Not URLSearchParams alone, which takes a plus for a space.
  const id = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("case");
  const entry = run.cases.find((each) => each.id === id);
  if (!byId("list").hidden) listScrolledTo = scrollY;
  const asked = { entry };
  open = asked;
  asked.data = entry?.script && (await load(entry));
  if (open !== asked) return;

  document.title = entry ? `${entry.id} · ${title}` : title;
  byId("list").hidden = Boolean(entry);
  byId("case").hidden = !entry;
  byId("reading").hidden = !asked.data;
  if (entry) {
    byId("heading").replaceChildren(heading(entry));
    byId("case-message").textContent = entry.script ? (asked.data ? "" : UNREADABLE) : failure(entry);
    showNeighbours(entry);
    if (asked.data) read(entry, asked.data);
  } else {
    showList();
    if (id != null) byId("list-message").textContent = `This run has no case named ${id}.`;
  }
  scrollTo(0, entry || id != null ? 0 : listScrolledTo);
}

function onKey(event) {
  if (!open.entry || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const moves = { arrowleft: "previous", arrowright: "next", escape: "all" };
  const onSlider = event.target === byId("slice") && key.startsWith("arrow");
  const action = moves[key] ? () => byId(moves[key]).click() : open.data && readingAction(key);
  if (!action || onSlider) return;
  event.preventDefault();
  action();
}

async function printListed() {
  const plain = { ...view, windows: {} };
  const sheets = [];
  byId("print-all").disabled = true;
  for (const entry of listed()) sheets.push(sheet(entry, entry.script && (await load(entry)), plain));
  byId("sheets").replaceChildren(...sheets);
  await Promise.all([...byId("sheets").querySelectorAll("img")].map((image) => image.decode()));
  byId("print-all").disabled = false;
  print();
}

byId("print").onclick = () => print();
byId("print-all").onclick = printListed;
addEventListener(
  "beforeprint",
  () => open.entry && byId("sheets").replaceChildren(sheet(open.entry, open.data, view)),
);
addEventListener("afterprint", () => byId("sheets").replaceChildren());
addEventListener("keydown", onKey);
addEventListener("hashchange", route);
history.scrollRestoration = "manual";
route();
