// The run, and the elements and words that the list and the cases share.

export const byId = (id) => document.getElementById(id);
export const run = JSON.parse(byId("run").textContent);
export const link = (entry) => `#case=${encodeURIComponent(entry.id)}`;

/** Children are nodes or text, so nothing that a user wrote can become markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

export const fixed = (value, digits) => (value == null ? "" : value.toFixed(digits));

/** With as many digits as it takes to tell it from the threshold, and never rounded to certainty. */
export function probability(value, threshold = run.threshold) {
  const digits = [2, 3, 4, 5].find((count) => fixed(value, count) !== fixed(threshold, count)) ?? 2;
  const [shown, unit] = [fixed(value, digits), 10 ** -digits];
  return (
    { [fixed(0, digits)]: `<${fixed(unit, digits)}`, [fixed(1, digits)]: `>${fixed(1 - unit, digits)}` }[
      shown
    ] ?? shown
  );
}

const ZONES = { peripheral: "peripheral zone", transition: "transition zone", outside: "outside the gland" };

export function position({ side, level, zone }) {
  const words = [`${side} ${level === "mid" ? "mid-gland" : level}`, ZONES[zone]].filter(Boolean).join(", ");
  return words[0].toUpperCase() + words.slice(1);
}

export function outcome(entry) {
  if (entry.failure != null) return "Failed";
  if (entry.flagged) return entry.label === 0 ? "False positive" : "Flagged";
  return entry.label === 1 ? "Missed" : "Not flagged";
}

export const truth = (entry) => ({ 0: "No significant cancer", 1: "Significant cancer" })[entry.label] ?? "";

export function badge(entry) {
  const words = outcome(entry);
  return element("span", { className: `badge ${words.toLowerCase().replace(" ", "-")}` }, words);
}

/** Resolves to a case's slices and outlines, or to nothing if their file is missing or damaged. */
export function load(entry) {
  return new Promise((resolve) => {
    const script = element("script", { src: entry.script.map(encodeURIComponent).join("/") });
    script.onload = script.onerror = () => {
      script.remove();
      // What another group's detector looked at is not known.
      resolve(script.caseData && run.imported ? { ...script.caseData, field: null } : script.caseData);
    };
    document.head.append(script);
  });
}

export const UNREADABLE =
  "This case's images cannot be read. Keep index.html in its run folder, beside the cases' folders.";
