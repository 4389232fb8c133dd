// Plots an answer's steps. A long answer's steps are pooled, so that a plot never has more columns than room.

/** @import { Step } from "./api.js" */

/** @typedef {{steps: number, ms: number, target: number, draft: number, lookup: number, grammar: number}} Pool */

const FEWEST_COLUMNS = 24;
const AXIS_WIDTH = 30;
const MARGIN = 6;
/** A single step's speed is too jumpy to read, so the line takes about this many together. */
const SMOOTHED_STEPS = 8;

/** @param {Step[]} steps @param {number} size */
function pooled(steps, size) {
  /** @type {Pool[]} */
  const pools = [];
  steps.forEach(({ ms, tokens }, index) => {
    if (index % size === 0) pools.push({ steps: 0, ms: 0, target: 0, draft: 0, lookup: 0, grammar: 0 });
    const pool = pools[pools.length - 1];
    pool.steps += 1;
    pool.ms += ms;
    for (const { source } of tokens) pool[source] += 1;
  });
  return pools;
}

/** @param {Pool} pool */
const tokensOf = (pool) => pool.target + pool.draft + pool.lookup + pool.grammar;

/** A canvas needs the colour that a theme's variable resolves to. @param {HTMLCanvasElement} canvas @param {string} name */
function colour(canvas, name) {
  canvas.style.color = `var(--${name})`;
  return getComputedStyle(canvas).color;
}

/**
 * Clears the canvas, draws an axis from zero to the largest value, and returns what is needed to draw on it.
 * @param {HTMLCanvasElement} canvas @param {number[]} values
 */
function frame(canvas, values) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  if (!pen || values.length === 0) return null;
  pen.scale(devicePixelRatio, devicePixelRatio);
  const top = Math.ceil(Math.max(...values));
  /** @param {number} value */
  const y = (value) => height - MARGIN - (value / top) * (height - 2 * MARGIN);
  pen.font = "10px system-ui, sans-serif";
  pen.textAlign = "right";
  for (const tick of [0, top]) {
    pen.fillStyle = colour(canvas, "faint");
    pen.fillText(String(tick), AXIS_WIDTH - 4, y(tick) + 3);
    pen.fillStyle = colour(canvas, "line");
    pen.fillRect(AXIS_WIDTH, y(tick), width, 1);
  }
  return { pen, y, column: (width - AXIS_WIDTH) / Math.max(values.length, FEWEST_COLUMNS) };
}

/** @param {HTMLCanvasElement} canvas @param {Step[]} steps */
const poolSize = (canvas, steps) => Math.ceil((3 * steps.length) / Math.max(canvas.clientWidth - AXIS_WIDTH, 1));

/** Tokens per step, stacked by who guessed them. @param {HTMLCanvasElement} canvas @param {Step[]} steps */
export function plotYield(canvas, steps) {
  const pools = pooled(steps, poolSize(canvas, steps));
  const plot = frame(
    canvas,
    pools.map((pool) => tokensOf(pool) / pool.steps),
  );
  if (!plot) return;
  const { pen, y, column } = plot;
  const floors = pools.map(() => 0);
  for (const source of /** @type {const} */ (["target", "draft", "lookup", "grammar"])) {
    pen.fillStyle = colour(canvas, source === "grammar" ? "lookup" : source);
    pools.forEach((pool, index) => {
      const ceiling = floors[index] + pool[source] / pool.steps;
      pen.fillRect(AXIS_WIDTH + index * column, y(ceiling), column * 0.8, y(floors[index]) - y(ceiling));
      floors[index] = ceiling;
    });
  }
}

/** Tokens per second. @param {HTMLCanvasElement} canvas @param {Step[]} steps */
export function plotSpeed(canvas, steps) {
  const size = poolSize(canvas, steps);
  const speeds = pooled(steps, size).map((_, index, pools) => {
    const recent = pools.slice(Math.max(0, index + 1 - Math.ceil(SMOOTHED_STEPS / size)), index + 1);
    return (
      (1000 * recent.reduce((sum, pool) => sum + tokensOf(pool), 0)) / recent.reduce((sum, pool) => sum + pool.ms, 0)
    );
  });
  const plot = frame(canvas, speeds);
  if (!plot) return;
  const { pen, y, column } = plot;
  for (const [index, speed] of speeds.entries()) pen.lineTo(AXIS_WIDTH + (index + 0.5) * column, y(speed));
  pen.strokeStyle = colour(canvas, "draft");
  pen.lineWidth = 1.8;
  pen.lineJoin = "round";
  pen.stroke();
}
