// The conversation: sending, stopping, settings and the key.

import { describeModel, hasKey, setKey, WrongKey } from "./api.js";
import { counted, find, oncePerFrame } from "./dom.js";
import { inspect, move, redraw } from "./inspector.js";
import { Turn } from "./turn.js";

/** @import { Answer } from "./answer.js" */
/** @import { ChatRequest } from "./api.js" */

const scroller = find("#scroller", HTMLElement);
const transcript = find("#transcript", HTMLElement);
const composer = find("#composer", HTMLFormElement);
const message = find("#message", HTMLTextAreaElement);
const problem = find("#problem", HTMLElement);
const keyDialog = find("#key-dialog", HTMLDialogElement);

/** @type {Turn[]} */
const turns = [];
/** Calls off the request that is running, if one is. @type {AbortController | null} */
let running = null;
/** The transcript follows a growing answer until the reader scrolls up. */
let isFollowing = true;

/** @param {AbortController | null} controller */
function setRunning(controller) {
  running = controller;
  find("#send", HTMLElement).hidden = running !== null;
  find("#stop", HTMLElement).hidden = running === null;
  transcript.ariaBusy = String(running !== null);
  for (const turn of turns) turn.compareButton.disabled = running !== null;
  // The button that had the focus is now hidden or disabled. On a phone, focus would bring up the keyboard.
  if (document.activeElement?.matches("#send, #stop, .compare") && matchMedia("(hover: hover)").matches)
    message.focus();
}

/** @param {unknown} error */
function report(error) {
  problem.textContent = error instanceof Error ? error.message : String(error);
  if (!(error instanceof WrongKey)) return;
  const advice = hasKey() ? "That key is wrong. Try another." : "Enter the key that the server was started with.";
  find("#key-advice", HTMLElement).textContent = advice;
  keyDialog.showModal();
}

async function connect() {
  problem.textContent = "";
  try {
    const { id, max_model_len } = await describeModel();
    find("#model", HTMLElement).textContent = `${id} · ${counted(max_model_len, "token")} of context`;
  } catch (error) {
    report(error);
  }
}

/** @param {string} question @returns {ChatRequest} */
function requestFor(question) {
  const system = find("#system", HTMLTextAreaElement).value;
  const messages = [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => turn.messages),
    { role: "user", content: question },
  ];
  // The seed is drawn here and not by the server, so that the answer can be asked for again.
  /** @type {ChatRequest} */
  const request = { messages, seed: crypto.getRandomValues(new Uint32Array(1))[0], draftree: { steps: true } };
  for (const [name, value] of new FormData(find("#settings", HTMLFormElement))) {
    if (value !== "") request[name] = name === "reasoning_effort" ? value : Number(value);
  }
  return request;
}

function follow() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
}

/**
 * Streams an answer into a turn, and returns why it is not whole, if it is not.
 * @param {Turn} turn @param {Answer} answer @param {ChatRequest} request
 */
async function receive(turn, answer, request) {
  const controller = new AbortController();
  setRunning(controller);
  problem.textContent = "";
  const draw = oncePerFrame(() => {
    turn.draw();
    redraw();
    if (turn === turns.at(-1)) follow();
  });
  draw();
  try {
    await answer.receive(request, controller.signal, draw);
    return "";
  } catch (error) {
    if (controller.signal.aborted) return "Stopped.";
    report(error);
    return "The answer broke off.";
  } finally {
    setRunning(null);
    draw();
  }
}

/** @param {string} question */
async function ask(question) {
  const turn = new Turn(question, requestFor(question));
  turns.push(turn);
  listenTo(turn);
  transcript.append(turn.element);
  inspect(turn);
  isFollowing = true;
  const remark = await receive(turn, turn.answer, turn.request);
  turn.finish(remark);
  find("#announcement", HTMLElement).textContent = remark || `Answer ${turns.length} is complete.`;
  if (remark && !turn.answer.content && !turn.answer.reasoning && turn === turns.at(-1)) {
    // Nothing came of the question, so it goes back to where it can be changed and sent again.
    turns.pop();
    turn.element.remove();
    message.value = [question, message.value].filter(Boolean).join("\n");
  }
}

/** @param {Turn} turn */
function listenTo(turn) {
  turn.element.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLElement && target.dataset.step)) return;
    isFollowing = false;
    inspect(turn, Number(target.dataset.step));
  });
  turn.element.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by || event.altKey || event.shiftKey) return;
    event.preventDefault();
    move(turn, by);
  });
  turn.compareButton.addEventListener("click", async () => {
    const { answer, request } = turn.beginComparison();
    isFollowing = turn === turns.at(-1);
    await receive(turn, answer, request);
    turn.finishComparison();
  });
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !message.value.trim()) return;
  const question = message.value;
  message.value = "";
  ask(question);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
find("#examples", HTMLElement).addEventListener("click", ({ target }) => {
  if (target instanceof HTMLButtonElement && !running) ask(target.textContent);
});
find("#stop", HTMLElement).addEventListener("click", () => running?.abort());
document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
});
find("#clear", HTMLElement).addEventListener("click", () => {
  running?.abort();
  turns.length = 0;
  transcript.replaceChildren();
  inspect(null);
  message.focus();
});
find("#open-settings", HTMLElement).addEventListener("click", () => {
  find("#settings-dialog", HTMLDialogElement).showModal();
});
find("#key-form", HTMLElement).addEventListener("submit", () => {
  const field = find("#key", HTMLInputElement);
  setKey(field.value);
  field.value = "";
  connect();
});

let lastScrollTop = 0;
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  isFollowing = scrollHeight - scrollTop - clientHeight < 24 || (isFollowing && scrollTop >= lastScrollTop);
  lastScrollTop = scrollTop;
});

if (matchMedia("(hover: hover)").matches) message.focus();
connect();
