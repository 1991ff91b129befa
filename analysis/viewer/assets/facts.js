// A case in words: its heading, its findings and its notes, for the screen and for paper.

import { badge, element, fixed, position, probability, run, truth } from "viewer/common.js";
import { regions, SEQUENCES } from "viewer/panel.js";

const SEEN = {
  trained: "The model was trained on this patient.",
  tuned: "The model was tuned on this patient.",
  calibrated: "The threshold was calibrated on this patient.",
};

export function heading(entry) {
  const bare = `${probability(entry.bare_score, run.bare_threshold)}, ${entry.bare_flagged ? "flagged" : "not flagged"}`;
  const facts = {
    Score: probability(entry.score),
    "Before refinement": entry.bare_score != null && bare,
    Gland: entry.gland_ml != null && `${fixed(entry.gland_ml, 0)} mL`,
    PSA: entry.psa != null && `${entry.psa} ng/mL`,
    "PSA density": entry.psa_density != null && `${fixed(entry.psa_density, 2)} ng/mL²`,
    Reference: truth(entry),
  };
  const fact = ([name, value]) =>
    value && element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const list = element("dl", {}, Object.entries(facts).map(fact).filter(Boolean));
  return element("div", { className: "heading" }, element("h1", {}, entry.id), badge(entry), list);
}

/** The regions that get a row and a key image. A backbone's finding that was kept is among the findings. */
export function namedRegions(data) {
  const named = (layer, name) =>
    regions(data, layer).map((region, index) => ({ ...region, layer, name: name(index + 1) }));
  return [
    ...named("findings", (number) => `Finding ${number}`),
    ...named("lesions", (number) => `Reference ${number}`),
    ...named("bare", () => "Removed").filter((region) => !region.meets.length),
  ];
}

function evidence(finding) {
  const contrast = (name) => {
    const ratio = finding.measured_contrast[`${name}_ring`];
    const words = name === "hbv" ? "high b-value" : SEQUENCES[name];
    return ratio != null && `${words}\u00a0${ratio < 0 ? "−" : "+"}${Math.abs(100 * ratio).toFixed(0)}%`;
  };
  const contrasts = Object.keys(SEQUENCES).map(contrast).filter(Boolean).join(", ");
  return `Evidence of cancer ${probability(finding.evidence, null)}.${contrasts && ` Against its surroundings: ${contrasts}.`}`;
}

function remark(region) {
  if (region.layer === "bare") return "Found before refinement, and not after.";
  if (region.layer === "findings") return region.evidence == null ? "" : evidence(region);
  return region.meets.length ? `Overlaps finding ${region.meets.join(" and ")}.` : "No finding overlaps it.";
}

function table(data, onChoice) {
  const columns = {
    Slice: (region) => String(data.slice_numbers[region.widest]),
    Probability: (region) =>
      probability(region.probability, region.layer === "bare" ? run.bare_threshold : run.threshold),
    "Diameter, mm": (region) => (region.diameter_mm === 0 ? "1 voxel" : fixed(region.diameter_mm, 1)),
    "Volume, mL": (region) => fixed(region.volume_mm3 / 1000, 2),
    "ADC, 10⁻⁶ mm²/s": (region) => fixed(region.adc_mean, 0),
    "In gland": (region) => region.share_in_gland != null && `${fixed(100 * region.share_in_gland, 0)}%`,
  };
  const row = (region) =>
    element(
      "tr",
      { onclick: () => onChoice?.(region) },
      element("td", {}, element("button", { className: `key ${region.layer}` }, region.name)),
      element(
        "td",
        { className: "words" },
        region.side && `${position(region)} `,
        element("small", {}, remark(region)),
      ),
      Object.entries(columns).map(([title, value]) =>
        element("td", { className: "number", title }, value(region) || null),
      ),
    );
  const titles = Object.keys(columns).map((title) => element("th", { className: "number" }, title));
  const head = element(
    "thead",
    {},
    element("tr", {}, element("th", {}), element("th", {}, "Location"), titles),
  );
  const body = element("tbody", {}, namedRegions(data).map(row));
  return element("div", { className: "card" }, element("table", {}, head, body));
}

export function details(entry, data, onChoice) {
  const resampled = `Only the prepared field is shown, with pixels of ${fixed(data.resampled_mm, 1)} mm.`;
  const notes = [SEEN[entry.seen], ...data.notes, data.resampled_mm && resampled].filter(Boolean);
  const note = (text) => element("li", { className: text.startsWith("warning") ? "warning" : "" }, text);
  return [
    !data.findings.length && element("p", { className: "message" }, "No findings at this threshold."),
    namedRegions(data).length > 0 && table(data, onChoice),
    element("ul", { className: "notes" }, notes.map(note)),
  ].filter(Boolean);
}

export const failure = (entry) =>
  `This study could not be processed, so it is neither flagged nor cleared. ${entry.failure}`;
