// One sequence on one slice, with its outlines, sides and scale. Positions are millimetres from its top left.

import { element } from "viewer/common.js";

export const SEQUENCES = { t2w: "T2W", hbv: "High b-value", adc: "ADC" };
export const LAYERS = {
  field: "Model's field",
  gland: "Gland",
  lesions: "Reference",
  bare: "Before refinement",
  findings: "Findings",
};
const MARGIN_MM = 14;

export const regions = (data, layer) => [data[layer] ?? []].flat();

/** Those that a case has, the topmost first. */
export const layersOf = (data) =>
  Object.keys(LAYERS)
    .filter((layer) => regions(data, layer).length)
    .reverse();

/** Where to start: the gland and the `chosen` regions fill the panel, on the first one's widest slice. */
export function firstView(data, ...chosen) {
  const shown = [...chosen, data.gland];
  const edge = (pick, side) => pick(...shown.map((region) => region.box_mm[side]));
  const [left, top, right, bottom] = [Math.min, Math.min, Math.max, Math.max].map(edge);
  const width = Math.min(Math.max(right - left, bottom - top) + 2 * MARGIN_MM, Math.max(...data.size_mm));
  const middle = (low, high, size) =>
    width > size ? size / 2 : clamp((low + high) / 2, width / 2, size - width / 2);
  return {
    slice: shown[0].widest,
    x: middle(left, right, data.size_mm[0]),
    y: middle(top, bottom, data.size_mm[1]),
    width,
  };
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function outlines(data, view, layer) {
  return regions(data, layer).flatMap((region, index) => {
    const d = region.outlines[view.slice];
    if (!d) return [];
    const path = shape("path", { d, class: layer });
    if (layer !== "findings") return [path];
    const points = [...d.matchAll(/(-?[\d.]+) (-?[\d.]+)/g)].map((pair) => pair.slice(1).map(Number));
    const [x, top] = points.reduce((highest, point) => (point[1] < highest[1] ? point : highest));
    const place = { x, y: top - view.width / 100, "font-size": view.width / 30 };
    return [path, shape("text", place, index + 1)];
  });
}

/** Returns the panel, and a function that draws a view in it: `slice`, `x`, `y`, `width`, `windows`, `layers`. */
export function makePanel(entry, data, name) {
  const label = (className, ...text) => element("span", { className }, text);
  const sequence = data.sequences[name];
  const title = SEQUENCES[name] + (entry.computed_sequences.includes(name) ? " (computed)" : "");
  const panel = element("figure", { className: `panel ${name}` }, label("title", title));
  if (!sequence) {
    panel.append(label("absent", "Not in this study"));
    return { panel, draw() {} };
  }
  const image = element("img", { alt: title, draggable: false, decoding: "sync" });
  const overlay = shape("svg", {});
  const [slice, levels, scale] = ["slice", "levels", "scale"].map((className) => label(className));
  panel.prepend(image, overlay);
  panel.append(label("right", "R"), label("left", "L"), label("front", "A"), slice, levels, scale);
  if (entry.phantom) panel.append(label("phantom", "Phantom"));

  function draw(view) {
    const [left, top] = [view.x - view.width / 2, view.y - view.width / 2];
    const share = (mm) => `${(100 * mm) / view.width}%`;
    const [low, high] = view.windows[name] ?? sequence.window;
    if (image.src !== sequence.slices[view.slice]) image.src = sequence.slices[view.slice];
    Object.assign(image.style, {
      left: share(-left),
      top: share(-top),
      width: share(data.size_mm[0]),
      height: share(data.size_mm[1]),
      // Together, these take `low` to black and `high` to white.
      filter: `brightness(${sequence.white / (high + low)}) contrast(${(high + low) / (high - low)})`,
    });
    overlay.setAttribute("viewBox", [left, top, view.width, view.width].join(" "));
    const shown = Object.keys(LAYERS).filter((layer) => view.layers.has(layer));
    overlay.replaceChildren(...shown.flatMap((layer) => outlines(data, view, layer)));
    const unseen = !data.field || data.field.outlines[view.slice] ? "" : "\nOutside the model's field";
    slice.textContent = `Slice ${data.slice_numbers[view.slice]}${unseen}`;
    levels.textContent = [low, high].map((level) => Number(level.toPrecision(3))).join("–");
    const barMm = view.width > 40 ? 10 : 5;
    scale.textContent = `${barMm} mm`;
    scale.style.width = share(barMm);
  }
  return { panel, draw };
}
