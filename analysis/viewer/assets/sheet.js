// A case as one printed page.

import { byId, element, UNREADABLE } from "viewer/common.js";
import { details, failure, heading, namedRegions } from "viewer/facts.js";
import { firstView, LAYERS, makePanel, regions, SEQUENCES } from "viewer/panel.js";

/** Rows of images give way to the table and the notes, which are always printed whole. */
function roomForRows(data) {
  const lines = 1.6 * namedRegions(data).length + data.notes.length;
  return lines <= 7 ? 3 : lines <= 18 ? 2 : 1;
}

function keyImages(entry, data, { windows, layers }) {
  const named = namedRegions(data);
  const slices = [...new Set((named.length ? named : [data.gland]).map((region) => region.widest))];
  const rows = slices.slice(0, roomForRows(data)).map((slice) => {
    const here = named.filter((region) => region.widest === slice);
    const view = { ...firstView(data, ...here), slice, windows, layers };
    const panels = Object.keys(SEQUENCES).map((name) => makePanel(entry, data, name));
    for (const { draw } of panels) draw(view);
    return element(
      "div",
      { className: "panels" },
      panels.map(({ panel }) => panel),
    );
  });
  const shown = Object.keys(LAYERS).filter((layer) => layers.has(layer) && regions(data, layer).length);
  const legend = shown
    .reverse()
    .map((layer) => element("span", { className: `key ${layer}` }, LAYERS[layer]));
  return [...rows, element("p", { className: "legend" }, legend)];
}

/** `view` gives the windows and the outlines. */
export function sheet(entry, data, view) {
  const masthead = element("header", {}, [...byId("masthead").cloneNode(true).children]);
  const body = data
    ? [...keyImages(entry, data, view), ...details(entry, data)]
    : element("p", { className: "message" }, entry.failure == null ? UNREADABLE : failure(entry));
  return element("article", {}, masthead, heading(entry), body);
}
