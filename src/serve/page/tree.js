// Draws one step's tree from left to right. The accepted path is the top row, so it reads as the answer does.

/** @import { Step, Token } from "./api.js" */

const CHARACTER = 7.3;
const PADDING = 6;
const HEIGHT = 21;
const ROW = 27;
const GAP = 16;
const MOST_CHARACTERS = 16;

/** @param {Element} parent @param {string} name @param {Record<string, string | number>} attributes */
function add(parent, name, attributes) {
  const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", name));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, String(value));
  return element;
}

/** White space is what tells many siblings apart, so it is made visible. @param {string} text */
function label(text) {
  const characters = [...text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→")];
  const shown = characters.length > MOST_CHARACTERS ? [...characters.slice(0, MOST_CHARACTERS - 1), "…"] : characters;
  // The characters of East Asian scripts, and emoji, take two columns.
  const columns = shown.reduce((sum, character) => sum + (character >= "\u2e80" ? 2 : 1), 0);
  return { text: shown.join(""), width: Math.max(columns, 1) * CHARACTER + 2 * PADDING };
}

/** @param {HTMLElement} holder @param {Step} step */
export function drawTree(holder, { nodes, path, tokens }) {
  holder.replaceChildren();
  const kept = tokens.map((token) => token.text).join("");
  const svg = add(holder, "svg", { role: "img", "aria-label": `A tree of guesses, which yielded: ${kept}` });
  let rows = 0;
  let right = 0;

  /** @param {Token} token @param {{x: number, y: number} | null} from @param {string} classes @param {string} title */
  function drawNode(token, from, classes, title) {
    // A stop token, or the first half of a character, adds no text.
    const { text, width } = label(token.text || "∎");
    const x = from ? from.x + GAP : 1;
    const y = rows * ROW + HEIGHT / 2 + 1;
    const group = add(svg, "g", { class: `${token.source} ${classes}` });
    add(group, "title", {}).textContent = `${JSON.stringify(token.text)}: ${title}`;
    if (from) {
      const bend = `H${from.x + GAP / 2}V${y - 5}q0 5 5 5`;
      // An edge goes behind all that is drawn already, so that it does not cover the accepted path.
      const edge = add(svg, "g", { class: classes });
      add(edge, "path", { d: `M${from.x} ${from.y}${from.y === y ? "" : bend}H${x}` });
      svg.prepend(edge);
    }
    add(group, "rect", { x, y: y - HEIGHT / 2, width, height: HEIGHT, rx: 5 });
    add(group, "text", { x: x + PADDING, y: y + 4 }).textContent = text;
    right = Math.max(right, x + width);
    return { group, x: x + width, y };
  }

  /** @param {number} index @param {{x: number, y: number} | null} from */
  function drawBranch(index, from) {
    const node = nodes[index];
    const guess = `${node.source} gave it ${(100 * node.probability).toFixed(1)}%`;
    const end = drawNode(
      node,
      from,
      path.includes(index) ? "accepted" : "",
      from ? guess : "the answer's latest token",
    );
    end.group.dataset.node = String(index);
    const own = index === path.at(-1) ? tokens[path.length - 1] : undefined;
    if (own) drawNode(own, end, "accepted own", "the model's own token");
    const children = [...nodes.keys()].filter((child) => nodes[child].parent === index);
    children.sort((left, other) => Number(path.includes(other)) - Number(path.includes(left)));
    if (own || children.length === 0) rows += 1;
    for (const child of children) drawBranch(child, end);
  }

  drawBranch(0, null);
  svg.setAttribute("width", String(right + 2));
  svg.setAttribute("height", String((rows - 1) * ROW + HEIGHT + 2));
}
