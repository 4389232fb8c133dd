// The panel beside the transcript: the plots of one answer, and the tree of one of its steps.

import { counted, duration, find, oncePerFrame } from "./dom.js";
import { plotSpeed, plotYield } from "./plots.js";
import { drawTree } from "./tree.js";

/** @import { Turn } from "./turn.js" */

const panel = find("#inspector", HTMLDetailsElement);
const caption = find("#step-caption", HTMLElement);
const tree = find("#tree", HTMLElement);
const previous = find("#previous-step", HTMLButtonElement);
const next = find("#next-step", HTMLButtonElement);
const invitation = caption.textContent;

/** @type {Turn | null} */
let shownTurn = null;
/** @type {number | null} */
let chosenStep = null;

export const redraw = oncePerFrame(() => {
  const { steps = [], tokens = 0, ms = 0 } = shownTurn?.answer ?? {};
  find("#mean-yield", HTMLElement).textContent = tokens ? (tokens / steps.length).toFixed(2) : "–";
  find("#mean-speed", HTMLElement).textContent = tokens ? ((1000 * tokens) / ms).toFixed(1) : "–";
  plotYield(find("#yield-plot", HTMLCanvasElement), steps);
  plotSpeed(find("#speed-plot", HTMLCanvasElement), steps);
  previous.disabled = !chosenStep;
  next.disabled = (chosenStep ?? -1) + 1 >= steps.length;
});

/** Shows a turn's plots, and one step's tree if `index` is given. @param {Turn | null} turn @param {number | null} index */
export function inspect(turn, index = null) {
  for (const span of document.querySelectorAll(".chosen")) span.classList.remove("chosen");
  [shownTurn, chosenStep] = [turn, index];
  redraw();
  if (turn === null || index === null) {
    caption.textContent = invitation;
    tree.replaceChildren();
    return;
  }
  const { steps } = turn.answer;
  const { nodes, path, ms } = steps[index];
  const outcome = `${path.length - 1} of ${counted(nodes.length - 1, "guess", "guesses")} kept, in ${duration(ms)}`;
  caption.textContent = `Step ${index + 1} of ${steps.length}: ${outcome}.`;
  drawTree(tree, steps[index]);
  panel.open = true;
  turn.mark(index)?.scrollIntoView({ block: "nearest" });
}

/** Chooses the step before or after the chosen one, or else the turn's first. @param {Turn | null} turn @param {number} by */
export function move(turn, by) {
  const index = turn === shownTurn && chosenStep !== null ? chosenStep + by : 0;
  if (turn?.answer.steps[index]) inspect(turn, index);
}

previous.addEventListener("click", () => move(shownTurn, -1));
next.addEventListener("click", () => move(shownTurn, 1));
new ResizeObserver(redraw).observe(panel);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
// On a phone the panel takes its room from the transcript.
panel.open = !matchMedia("(width < 800px)").matches;
