const logit = (probability) => Math.log(probability / (1 - probability));
const expit = (logOdds) => 1 / (1 + Math.exp(-logOdds));
const count = (items, test) => items.filter(test).length;
const SLIDER_REACH = 15;

/** Three digits, and more where a probability would round to 1. */
function inWords(probability) {
  const nines = Math.min(12, Math.floor(-Math.log10(1 - probability)));
  return Number(probability.toPrecision(Math.max(3, nines + 2)));
}

function caseLink({ id, address }) {
  const link = document.createElement(address ? "a" : "span");
  link.textContent = id;
  if (address) link.href = address;
  return link;
}

/** A panel's `x` and `y` give the share of the picture's size as slope * value + intercept. */
function placePoint(point, x, y) {
  const panel = JSON.parse(point.dataset.panel);
  point.hidden = Number.isNaN(x + y);
  point.style.left = `${100 * (panel.x[0] * x + panel.x[1])}%`;
  point.style.bottom = `${100 * (panel.y[0] * y + panel.y[1])}%`;
}

function startControl(control) {
  const { cases, candidates, maps, seeds, thresholds } = JSON.parse(control.dataset.results);
  const [slider, box] = control.querySelectorAll("input");
  const [casePoint, lesionPoint] = control.parentElement.querySelectorAll(".point");
  const threshold = thresholds[Math.floor(thresholds.length / 2)];
  const cancers = cases.filter((entry) => entry.cancer);
  const others = cases.filter((entry) => !entry.cancer);
  const lesions = count(candidates, ([hit]) => hit);

  function showCount(name, part, whole) {
    const [shown, total] = [part, whole].map((rows) => Number((rows.length / seeds).toFixed(1)));
    const share = total ? ` (${Math.round((100 * part.length) / whole.length)}%)` : "";
    control.querySelector(`[data-count=${name}]`).textContent = `${shown} of ${total}${share}`;
    const once = new Map(part.map((entry) => [entry.id, entry]));
    control.querySelector(`[data-cases=${name}]`)?.replaceChildren(...[...once.values()].map(caseLink));
  }

  function show(probability, flagged) {
    const found = cancers.filter(flagged);
    const cleared = others.filter((entry) => !flagged(entry));
    showCount("found", found, cancers);
    showCount(
      "missed",
      cancers.filter((entry) => !flagged(entry)),
      cancers,
    );
    showCount("alarms", others.filter(flagged), others);
    showCount("cleared", cleared, others);
    placePoint(casePoint, cleared.length / others.length, found.length / cancers.length);
    const above = candidates.filter(([, confidence]) => confidence > probability);
    const hits = count(above, ([hit]) => hit);
    placePoint(lesionPoint, (above.length - hits) / maps, hits / lesions);
    lesionPoint.hidden ||= Number.isNaN(probability);
  }

  const move = (probability) => show(probability, (entry) => entry.score > logit(probability));

  function reset() {
    slider.value = logit(threshold);
    // Runs that are each decided at their own threshold have no one number, and no point on the lesions' curve.
    const shared = thresholds.length === 1;
    box.value = shared ? inWords(threshold) : "";
    box.placeholder = shared ? "" : "by run";
    show(shared ? threshold : Number.NaN, (entry) => entry.flagged);
  }

  const levels = [0, logit(threshold), ...cases.map((entry) => entry.score)].sort((a, b) => a - b);
  slider.min = Math.max(levels[0] - 0.5, -SLIDER_REACH);
  slider.max = Math.min(levels.at(-1) + 0.5, SLIDER_REACH);
  slider.addEventListener("input", () => {
    box.value = inWords(expit(slider.valueAsNumber));
    move(box.valueAsNumber);
  });
  box.addEventListener("input", () => {
    if (!box.validity.valid) return;
    slider.value = Math.max(-SLIDER_REACH, Math.min(logit(box.valueAsNumber), SLIDER_REACH));
    move(box.valueAsNumber);
  });
  control.querySelector("button").addEventListener("click", reset);
  reset();
  control.hidden = false;
}

document.querySelectorAll(".control").forEach(startControl);

// Each picture is in the page once. Its link serves that copy, so it works when the page is sent alone.
for (const picture of document.querySelectorAll("img.plot")) {
  picture.closest("figure").querySelector("a[download]").href = picture.src;
}

addEventListener("beforeprint", () => {
  const folded = [...document.querySelectorAll("details.rows:not([open])")];
  const unfold = (open) => {
    for (const details of folded) details.open = open;
  };
  unfold(true);
  addEventListener("afterprint", () => unfold(false), { once: true });
});
