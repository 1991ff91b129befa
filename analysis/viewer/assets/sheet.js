// A case as one printed page.

import { byId, element, UNREADABLE } from "viewer/common.js";
import { details, failure, heading, namedRegions } from "viewer/facts.js";
import { firstView, LAYERS, layersOf, makePanel, SEQUENCES } from "viewer/panel.js";

/** Fewer and smaller images make room for the table and the notes, which are always printed whole. */
function keyImages(entry, data, { windows, layers }) {
  const named = namedRegions(data);
  const slices = [...new Set((named.length ? named : [data.gland]).map((region) => region.widest))];
  const rows = slices.slice(0, named.length <= 5 ? 3 : named.length <= 10 ? 2 : 1);
  const panels = rows.flatMap((slice) => {
    const here = named.filter((region) => region.widest === slice);
    return Object.keys(SEQUENCES).map((name) => {
      const { panel, draw } = makePanel(entry, data, name);
      draw({ ...firstView(data, ...here), slice, windows, layers });
      return panel;
    });
  });
  const grid = element("div", { className: "panels", style: `--rows: ${rows.length}` }, panels);
  return element("div", { className: "key-images" }, grid);
}

function legend(data, { layers }) {
  const shown = layersOf(data).filter((layer) => layers.has(layer));
  const keys = shown.map((layer) => element("span", { className: `key ${layer}` }, LAYERS[layer]));
  return element("p", { className: "legend" }, keys);
}

/** `view` gives the windows and the outlines. */
export function sheet(entry, data, view) {
  const masthead = element("header", {}, [...byId("masthead").cloneNode(true).children]);
  const words = data
    ? [...details(entry, data), legend(data, view)]
    : element("p", { className: "message" }, entry.failure == null ? UNREADABLE : failure(entry));
  return element(
    "article",
    {},
    element("div", {}, masthead, heading(entry), words),
    data && keyImages(entry, data, view),
  );
}
