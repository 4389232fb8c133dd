// One answer as it streams in: its text, its steps, and which token each piece of the text came from.

import { streamAnswer } from "./api.js";

/** @import { ChatRequest, Source, Step } from "./api.js" */

/**
 * @typedef {"reasoning" | "content"} Part
 * @typedef {{part: Part, text: string, source: Source, step: number | null}} Piece
 */

/** The server leaves these marks out of the text, with the white space around them. */
const MARKS = /^\s*<\/?think>\s*/;

export class Answer {
  /** @type {Step[]} */
  steps = [];
  /** The pieces that have yet to be shown. @type {Piece[]} */
  unshown = [];
  reasoning = "";
  content = "";
  /** The tokens and the time of the steps. The first token comes from the prompt's pass, and is in neither. */
  tokens = 0;
  ms = 0;
  /** @type {string | null} */
  finishReason = null;
  /** The tokens whose text has not come yet. @type {Omit<Piece, "part">[]} */
  #waiting = [];

  /** @param {ChatRequest} request @param {AbortSignal} signal @param {() => void} onChange */
  async receive(request, signal, onChange) {
    for await (const { choices, draftree } of streamAnswer(request, signal)) {
      for (const step of draftree?.steps ?? []) this.#addStep(step);
      for (const { delta, finish_reason } of choices ?? []) {
        this.#addText("reasoning", delta.reasoning_content);
        this.#addText("content", delta.content);
        this.finishReason ??= finish_reason;
      }
      onChange();
    }
  }

  /** @param {Step} step */
  #addStep(step) {
    for (const { text, source } of step.tokens) this.#waiting.push({ text, source, step: this.steps.length });
    this.steps.push(step);
    this.tokens += step.tokens.length;
    this.ms += step.ms;
  }

  /**
   * The server holds some text back and drops some, so a delta is not always one token. It is looked for among the
   * waiting tokens, and cut where they meet.
   * @param {Part} part @param {string | null | undefined} text
   */
  #addText(part, text) {
    if (!text) return;
    this[part] += text;
    const waiting = this.#waiting.map((token) => token.text).join("");
    const start = waiting.indexOf(text, waiting.startsWith(text) ? 0 : (MARKS.exec(waiting)?.[0].length ?? 0));
    if (start < 0) {
      this.unshown.push({ part, text, source: "target", step: null });
      return;
    }
    this.#take(start);
    for (const token of this.#take(text.length)) this.unshown.push({ part, ...token });
  }

  /** Removes so many characters from the waiting tokens, and returns them by token. @param {number} length */
  #take(length) {
    const taken = [];
    for (let left = length; left > 0; ) {
      const token = this.#waiting[0];
      const text = token.text.slice(0, left);
      if (text) taken.push({ ...token, text });
      token.text = token.text.slice(left);
      if (!token.text) this.#waiting.shift();
      left -= text.length;
    }
    return taken;
  }
}
