// A real server and a real browser. DRAFTREE_TEST_BINARY names the binary, and chromium must be on the PATH.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const BINARY = process.env.DRAFTREE_TEST_BINARY ?? "target/debug/draftree";
const PAIR = ["-m", "tests/fixtures/target-q4_k_m.gguf", "-d", "tests/fixtures/dflash-q8_0.gguf"];

export function launchBrowser() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  // The name stands for this machine as another one would see it.
  return chromium.launch({ executablePath, args: ["--host-resolver-rules=MAP desk.test 127.0.0.1"] });
}

/** Serves the tiny pair until the test ends. `replies` are what it is made to say, in turn. */
export async function serve(test, { flags = [], replies } = {}) {
  const folder = mkdtempSync(join(tmpdir(), "draftree-page-"));
  if (replies) writeFileSync(join(folder, "replies.json"), JSON.stringify(replies));
  const scripted = replies ? ["--replies", join(folder, "replies.json")] : [];
  const usual = ["--device", "cpu", "--threads", "1", "--port", "0", "--ctx", "8192", "--budget", "15"];
  const child = spawn(BINARY, ["serve", ...PAIR, ...usual, ...scripted, ...flags], {
    stdio: ["ignore", "pipe", "ignore"],
  });
  test.after(() => {
    child.kill("SIGKILL");
    rmSync(folder, { recursive: true });
  });
  const failed = once(child, "exit").then(([code]) => [`the server ended with ${code}`]);
  const [line] = await Promise.race([once(createInterface(child.stdout), "line"), failed]);
  assert.match(line, /^listening on /);
  return { url: line.match(/http:\S+/)[0], child };
}

/** Opens the page. The test fails if a script throws, the policy is broken, or another address is asked for anything. */
export async function open(test, browser, url, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, ...options });
  const faults = [];
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  test.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(url);
  return page;
}

export async function configure(page, settings) {
  await page.click("#open-settings");
  for (const [label, value] of Object.entries(settings)) {
    const field = page.locator("#settings").getByLabel(label);
    await (label === "Reasoning" ? field.selectOption(value) : field.fill(String(value)));
  }
  await page.getByRole("button", { name: "Done" }).click();
}

export async function send(page, question) {
  await page.fill("#message", question);
  await page.press("#message", "Enter");
}

export const untilIdle = (page) => page.waitForSelector("#send:visible");

/** Does `action`, and returns the request that it made the page send, once that has been answered. */
export async function requestOf(page, action) {
  const [request] = await Promise.all([page.waitForRequest("**/v1/chat/completions"), action()]);
  await untilIdle(page);
  return request.postDataJSON();
}

export const ask = (page, question) => requestOf(page, () => send(page, question));

/** The same request from outside the browser. */
export function post(url, request, headers = {}) {
  const options = { method: "POST", headers: { "Content-Type": "application/json", ...headers } };
  return fetch(`${url}/v1/chat/completions`, { ...options, body: JSON.stringify(request) });
}

export async function chunksOf(url, request) {
  const events = (await (await post(url, request)).text()).split("\n").filter((line) => line.startsWith("data: {"));
  return events.map((line) => JSON.parse(line.slice("data: ".length)));
}

export const textOf = (chunks) => chunks.map((chunk) => chunk.choices[0].delta.content ?? "").join("");
