// Talks to the server that this page came from. Addresses are relative, so that a proxy may put it in a folder.

/**
 * @typedef {"target" | "draft" | "lookup" | "grammar"} Source
 * @typedef {{token: number, text: string, source: Source}} Token
 * @typedef {Token & {parent: number | null, probability: number}} TreeNode
 * @typedef {{nodes: TreeNode[], path: number[], tokens: Token[], ms: number}} Step
 * @typedef {{content?: string | null, reasoning_content?: string}} Delta
 * @typedef {{choices?: {delta: Delta, finish_reason: string | null}[], draftree?: {steps: Step[]}, error?: {message: string}}} Chunk
 * @typedef {Record<string, unknown>} ChatRequest
 */

const KEY = "draftree-key";
const LOST = "The server cannot be reached. Is draftree serve still running?";

export class WrongKey extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** The key lasts as long as the tab. @param {string} key */
export function setKey(key) {
  sessionStorage.setItem(KEY, key.trim());
}

/** Browsers report a lost connection as a TypeError, in words that help nobody. @param {unknown} error @returns {never} */
function explain(error) {
  throw error instanceof TypeError ? new Error(LOST) : error;
}

/** @param {string} path @param {RequestInit} options */
async function send(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (hasKey()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(KEY)}`);
  const response = await fetch(path, { ...options, headers }).catch(explain);
  if (response.ok) return response;
  if (response.status === 401) throw new WrongKey("This server needs its key.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with HTTP ${response.status}.`);
}

/** @returns {Promise<{id: string, max_model_len: number}>} */
export async function describeModel() {
  return (await (await send("v1/models")).json()).data[0];
}

/**
 * Yields the chunks of an answer. A stream that ends without its last event is an error.
 * @param {ChatRequest} request @param {AbortSignal} signal @returns {AsyncGenerator<Chunk>}
 */
export async function* streamAnswer(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await send("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let rested = performance.now();
  for (;;) {
    const text = (await reader?.read().catch(explain))?.value;
    if (text === undefined) throw new Error(LOST);
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      /** @type {Chunk} */
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
      // A backlog would otherwise be read in one task, with no turn for a click. A hidden tab's timers are too slow.
      if (performance.now() - rested > 20 && !document.hidden) {
        await new Promise((resolve) => setTimeout(resolve));
        rested = performance.now();
      }
      signal.throwIfAborted();
    }
  }
}
