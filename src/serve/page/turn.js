// A question and its answer in the transcript, and the same answer again with no draft.

import { Answer } from "./answer.js";
import { counted, duration, find } from "./dom.js";

/** @import { Piece } from "./answer.js" */
/** @import { ChatRequest } from "./api.js" */

/** Adding to a block lays it out again. So a block ends at a line break once it has this many tokens. */
const BLOCK_TOKENS = 200;
const MOST_BLOCK_TOKENS = 1000;

/** @param {HTMLElement} text @param {Piece} piece */
function append(text, piece) {
  let block = text.lastElementChild;
  const tokens = block?.childNodes.length ?? 0;
  const endsLine = block?.lastChild?.textContent?.endsWith("\n");
  if (!block || tokens >= (endsLine ? BLOCK_TOKENS : MOST_BLOCK_TOKENS)) {
    block = text.appendChild(document.createElement("div"));
  }
  const span = block.appendChild(document.createElement("span"));
  span.className = piece.source;
  span.textContent = piece.text;
  return span;
}

export class Turn {
  answer = new Answer();
  /** The answer with no draft, once it has been asked for. @type {Answer | null} */
  plain = null;
  element = document.importNode(find("article", HTMLElement, find("#turn", HTMLTemplateElement).content), true);
  compareButton = find(".compare", HTMLButtonElement, this.element);
  #remark = "";

  /** @param {string} question @param {ChatRequest} request */
  constructor(question, request) {
    this.question = question;
    this.request = request;
    this.#part(".question").textContent = question;
    this.#part(".summary").textContent = "Reading the prompt…";
  }

  /** @param {string} selector */
  #part(selector) {
    return find(selector, HTMLElement, this.element);
  }

  /** The turn as a later request repeats it. */
  get messages() {
    const { content, reasoning } = this.answer;
    const answer = { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) };
    return [{ role: "user", content: this.question }, answer];
  }

  /** Brings the document up to date with what has arrived. */
  draw() {
    const texts = { reasoning: this.#part(".reasoning .tokens"), content: this.#part(".content") };
    for (const piece of this.answer.unshown.splice(0)) {
      const span = append(texts[piece.part], piece);
      if (piece.step !== null) span.dataset.step = String(piece.step);
    }
    this.#part(".reasoning").hidden = !this.answer.reasoning;
    if (this.plain) this.#drawRace(this.plain);
    else if (this.answer.steps.length > 0) this.#summarise();
  }

  #summarise() {
    const { steps, tokens, ms } = this.answer;
    const figures = `${counted(tokens + 1, "token")} in ${counted(steps.length, "step")} and ${duration(ms)}.`;
    this.#part(".summary").textContent = `${steps.length > 0 ? figures : ""} ${this.#remark}`.trim();
  }

  /** @param {string} remark Why the answer is not whole, if it is not. */
  finish(remark) {
    this.#remark = this.answer.finishReason === "length" ? "Cut off at the limit." : remark;
    this.draw();
    this.#summarise();
    this.compareButton.hidden = this.answer.steps.length === 0;
  }

  /** Returns the request for the same answer with no draft. Of an answer that was stopped, it asks for as much. */
  beginComparison() {
    this.plain = new Answer();
    this.#part(".comparison").hidden = false;
    this.#part(".plain").replaceChildren();
    this.#judge("Answering with no draft…", false);
    const limit = this.answer.finishReason === null ? { max_tokens: this.answer.tokens + 1 } : {};
    return { answer: this.plain, request: { ...this.request, ...limit, draftree: { steps: true, budget: 0 } } };
  }

  /** @param {Answer} plain */
  #drawRace(plain) {
    const text = this.#part(".plain");
    for (const piece of plain.unshown.splice(0)) append(text, piece);
    const times = [this.answer.ms, plain.ms];
    this.element.querySelectorAll(".race").forEach((race, index) => {
      find(".bar", HTMLElement, race).style.width = `${(100 * times[index]) / Math.max(...times)}%`;
      find(".time", HTMLElement, race).textContent = duration(times[index]);
    });
  }

  finishComparison() {
    this.draw();
    const { answer, plain } = this;
    if (!plain?.finishReason) return this.#judge("The answer with no draft was not finished.", false);
    /** A stopped answer may lack the text of its last tokens. @param {"reasoning" | "content"} part */
    const agrees = (part) =>
      answer.finishReason ? plain[part] === answer[part] : plain[part].startsWith(answer[part]);
    if (!agrees("reasoning") || !agrees("content")) return this.#judge("The two texts differ.", true);
    this.#judge(
      `The text is the same. With no draft it took ${(plain.ms / answer.ms).toFixed(2)} times as long.`,
      false,
    );
  }

  /** @param {string} verdict @param {boolean} hasFailed */
  #judge(verdict, hasFailed) {
    this.#part(".verdict").textContent = verdict;
    this.#part(".verdict").classList.toggle("failed", hasFailed);
  }

  /** Marks the tokens of one step, and returns the first. @param {number} step */
  mark(step) {
    const spans = this.element.querySelectorAll(`[data-step="${step}"]`);
    for (const span of spans) span.classList.add("chosen");
    return spans[0];
  }
}
