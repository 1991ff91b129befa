// Reading one case: three linked panels, moved by the pointer, the keys and the controls under them.

import { byId, element } from "viewer/common.js";
import { details, namedRegions } from "viewer/facts.js";
import { clamp, firstView, LAYERS, layersOf, makePanel, SEQUENCES } from "viewer/panel.js";

const ZOOM_STEP = 1.25;
const NARROWEST_MM = 15;
const WHEEL_PIXELS_PER_SLICE = 40;

/** The chosen outlines stay from case to case. */
export const view = { layers: new Set(["gland", "lesions", "bare", "findings"]), windows: {} };
let data;
let panels = [];
let putAway = new Set(view.layers);
let wheeled = 0;

function change(changes = {}) {
  Object.assign(view, changes);
  view.slice = clamp(view.slice, 0, data.slice_numbers.length - 1);
  view.width = clamp(view.width, NARROWEST_MM, Math.max(...data.size_mm));
  [view.x, view.y] = [view.x, view.y].map((mm, axis) => clamp(mm, 0, data.size_mm[axis]));
  for (const { draw } of panels) draw(view);
  Object.assign(byId("slice"), {
    value: view.slice,
    ariaValueText: `Slice ${data.slice_numbers[view.slice]}`,
  });
  for (const button of byId("layers").children) button.ariaPressed = view.layers.has(button.name);
}

const step = (slices) => change({ slice: view.slice + slices });
const zoom = (factor) => change({ width: view.width / factor });
const reset = () => change({ ...firstView(data, ...namedRegions(data).slice(0, 1)), windows: {} });

function goTo(region) {
  const [left, top, right, bottom] = region.box_mm;
  const [x, y] = [(left + right) / 2, (top + bottom) / 2];
  const inSight = Math.max(Math.abs(x - view.x), Math.abs(y - view.y)) < 0.4 * view.width;
  change({ slice: region.widest, ...(inSight ? {} : { x, y }) });
  byId("panels").scrollIntoView({ block: "nearest" });
}

function toggleLayer(layer) {
  if (!view.layers.delete(layer)) view.layers.add(layer);
  change();
}

function toggleOutlines() {
  if (view.layers.size) putAway = view.layers;
  change({ layers: new Set(view.layers.size ? [] : putAway) });
}

function onWheel(event) {
  event.preventDefault();
  if (event.ctrlKey || event.metaKey) return zoom(ZOOM_STEP ** clamp(-event.deltaY / 50, -1, 1));
  // A wheel's notch is one slice, and a touchpad's many small moves add up to one.
  wheeled += event.deltaY;
  if (Math.abs(wheeled) < WHEEL_PIXELS_PER_SLICE) return;
  step(-Math.sign(wheeled));
  wheeled = 0;
}

/** A drag to the right widens the window, and one downwards darkens the image. */
function dragged(name, [low, high], across, down) {
  const { white } = data.sequences[name];
  const width = clamp((high - low) * 4 ** across, white / 50, 2 * white);
  const level = clamp((low + high) / 2 + down * white * 0.5, width / 2, Math.max(white, width / 2));
  return { windows: { ...view.windows, [name]: [level - width / 2, level + width / 2] } };
}

function onPress(press, name) {
  const panel = press.currentTarget;
  const start = { ...view };
  const pans = press.shiftKey || press.button !== 0;
  panel.setPointerCapture(press.pointerId);
  panel.onpointermove = (move) => {
    const [across, down] = ["clientX", "clientY"].map(
      (axis) => (move[axis] - press[axis]) / panel.clientWidth,
    );
    // A finger has no wheel, and dragging it up and down scrolls the page.
    if (press.pointerType === "touch") change({ slice: start.slice + Math.round(across * 12) });
    else if (pans) change({ x: start.x - across * view.width, y: start.y - down * view.width });
    else change(dragged(name, start.windows[name] ?? data.sequences[name].window, across, down));
  };
  panel.onlostpointercapture = () => {
    panel.onpointermove = null;
  };
}

function marks(region) {
  return Object.keys(region.outlines).map((slice) => {
    const style = `--at: ${slice / Math.max(data.slice_numbers.length - 1, 1)}`;
    return element("i", { className: region.layer, style });
  });
}

export function read(entry, loaded) {
  data = loaded;
  panels = Object.keys(SEQUENCES).map((name) => {
    const made = makePanel(entry, data, name);
    if (data.sequences[name]) {
      made.panel.onpointerdown = (press) => onPress(press, name);
      made.panel.ondblclick = () => made.panel.classList.toggle("alone");
    }
    return made;
  });
  const toggle = (name) =>
    element("button", { name, className: `key ${name}`, onclick: () => toggleLayer(name) }, LAYERS[name]);
  byId("panels").replaceChildren(...panels.map(({ panel }) => panel));
  byId("layers").replaceChildren(...layersOf(data).map(toggle));
  byId("marks").replaceChildren(...namedRegions(data).flatMap(marks));
  byId("details").replaceChildren(...details(entry, data, goTo));
  byId("slice").max = data.slice_numbers.length - 1;
  reset();
}

/** What a key does while a case is being read, if anything. */
export function readingAction(key) {
  const finding = /^[1-9]$/.test(key) && data.findings[key - 1];
  if (finding) return () => goTo(finding);
  return {
    arrowup: () => step(1),
    arrowdown: () => step(-1),
    "+": () => zoom(ZOOM_STEP),
    "=": () => zoom(ZOOM_STEP),
    "-": () => zoom(1 / ZOOM_STEP),
    o: toggleOutlines,
    r: reset,
  }[key];
}

byId("panels").addEventListener("wheel", onWheel, { passive: false });
byId("panels").oncontextmenu = (event) => event.preventDefault();
byId("slice").oninput = (event) => change({ slice: event.target.valueAsNumber });
byId("zoom-in").onclick = () => zoom(ZOOM_STEP);
byId("zoom-out").onclick = () => zoom(1 / ZOOM_STEP);
byId("reset").onclick = reset;
