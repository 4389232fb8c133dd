// The page at `/`, in headless Chromium against the real server.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import {
  ask,
  chunksOf,
  configure,
  launchBrowser,
  open,
  post,
  requestOf,
  send,
  serve,
  textOf,
  untilIdle,
} from "./harness.js";

const QUESTION = "Write a function that reads a file.";
const ENDLESS = "for index in range(10):\n    print(index)\n".repeat(400);

let browser;
before(async () => {
  browser = await launchBrowser();
});
after(() => browser.close());

const answers = (page) => page.locator(".content").allTextContents();

test("a chat of two turns shows the server's answers, sampled as the settings say", async (t) => {
  const { url } = await serve(t);
  const page = await open(t, browser, url);
  await configure(page, {
    "Most tokens": 24,
    Temperature: 0.7,
    "Top-k": 20,
    "System message": "Be brief.",
    Reasoning: "Off",
  });
  const requests = [await ask(page, QUESTION), await ask(page, "And one that writes it?")];
  const expected = [textOf(await chunksOf(url, requests[0])), textOf(await chunksOf(url, requests[1]))];
  assert.ok(expected.every(Boolean));
  assert.deepEqual(await answers(page), expected);
  const { messages, temperature, top_k, max_tokens, reasoning_effort } = requests[1];
  assert.deepEqual([temperature, top_k, max_tokens, reasoning_effort], [0.7, 20, 24, "none"]);
  assert.deepEqual(
    messages.map(({ content }) => content),
    ["Be brief.", QUESTION, expected[0], "And one that writes it?"],
  );
  await page.getByRole("button", { name: "New chat" }).click();
  assert.equal((await ask(page, QUESTION)).messages.length, 2);
});

test("tokens, trees and figures are those of the JSON", async (t) => {
  const { url } = await serve(t);
  const page = await open(t, browser, url);
  await configure(page, { "Most tokens": 48, Reasoning: "Off" });
  const chunks = await chunksOf(url, await ask(page, QUESTION));
  const steps = chunks.flatMap((chunk) => chunk.draftree.steps);
  const spans = await page.$$eval(".content [data-step]", (all) =>
    all.map((span) => [Number(span.dataset.step), span.className, span.textContent]),
  );
  const tokens = steps.flatMap((step, index) => step.tokens.map(({ source, text }) => [index, source, text]));
  // The server holds white space back, so that comes in spans of its own.
  const words = (all) => all.map(([step, source, text]) => [step, source, text.trim()]).filter(([, , text]) => text);
  assert.deepEqual(words(spans), words(tokens));
  assert.ok(spans.some(([, source]) => source === "draft"));

  const index = steps.findIndex((step) => step.path.length > 2);
  await page.locator(`[data-step="${index}"]`).last().click();
  // The parents are read from the drawing itself: each edge runs from the right of one box to the left of another.
  const drawn = await page.$eval("#tree svg", (svg) => {
    const groups = [...svg.querySelectorAll("[data-node]")].sort((a, b) => a.dataset.node - b.dataset.node);
    const boxes = groups.map((group) => group.querySelector("rect").getBBox());
    const edges = [...svg.querySelectorAll("path")].map((edge) =>
      [0, 1e6].map((along) => edge.getPointAtLength(along)),
    );
    const meets = (point, x, box) => Math.hypot(point.x - x, point.y - box.y - box.height / 2) < 0.5;
    return groups.map((group, node) => {
      const edge = edges.find(([, end]) => meets(end, boxes[node].x, boxes[node]));
      const parent = edge ? boxes.findIndex((box) => meets(edge[0], box.x + box.width, box)) : null;
      const text = JSON.parse(group.querySelector("title").textContent.match(/^".*"/s)[0]);
      return { text, parent, source: group.classList[0], accepted: group.classList.contains("accepted") };
    });
  });
  const { nodes, path } = steps[index];
  assert.equal(nodes.length, 16);
  assert.deepEqual(
    drawn,
    nodes.map(({ text, parent, source }, node) => ({ text, parent, source, accepted: path.includes(node) })),
  );
  await page.keyboard.press("ArrowRight");
  assert.match(await page.textContent("#step-caption"), new RegExp(`^Step ${index + 2} of ${steps.length}:`));
  const mean = chunks.at(-1).draftree.tokens_per_step.toFixed(2);
  await page.waitForSelector(`#mean-yield:text-is("${mean}")`);
});

test("the answer with no draft is the same, even when sampled, and a difference would show", async (t) => {
  const { url } = await serve(t);
  const page = await open(t, browser, url);
  await configure(page, { "Most tokens": 32, Temperature: 1, Reasoning: "Off" });
  await ask(page, QUESTION);
  const request = await requestOf(page, () => page.click(".compare"));
  assert.match(
    await page.textContent(".verdict"),
    /^The text is the same\. With no draft it took [\d.]+ times as long/,
  );
  assert.equal(await page.textContent(".plain"), (await answers(page))[0]);
  assert.equal((await chunksOf(url, request)).at(-1).draftree.drafted, 0);

  const fickle = await open(t, browser, (await serve(t, { replies: ["One two three.", "One two four."] })).url);
  await configure(fickle, { Reasoning: "Off" });
  await ask(fickle, QUESTION);
  await requestOf(fickle, () => fickle.click(".compare"));
  assert.equal(await fickle.textContent(".verdict"), "The two texts differ.");
});

test("stopping keeps what has come and frees the server, and a lost server is reported", async (t) => {
  const { url, child } = await serve(t, { replies: [ENDLESS], flags: ["--effort", "none"] });
  const page = await open(t, browser, url);
  for (const [turn, stop] of [() => page.click("#stop"), () => page.keyboard.press("Escape")].entries()) {
    await send(page, QUESTION);
    await page.waitForSelector(`article:nth-child(${turn + 1}) [data-step="1"]`);
    await stop();
    await page.waitForSelector(`article:nth-child(${turn + 1}) .summary:has-text("Stopped.")`);
    const text = (await answers(page))[turn];
    assert.ok(ENDLESS.startsWith(text) && text.length < ENDLESS.length - 1);
  }
  await requestOf(page, () => page.locator(".compare").first().click());
  assert.match(await page.textContent(".verdict"), /^The text is the same/);

  await send(page, QUESTION);
  await page.waitForSelector('article:nth-child(3) [data-step="1"]');
  child.kill("SIGKILL");
  await page.waitForSelector('.summary:has-text("broke off")');
  assert.match(await page.textContent("#problem"), /cannot be reached/);
  await ask(page, "Are you there?");
  assert.match(await page.textContent("#problem"), /cannot be reached/);
  assert.equal(await page.inputValue("#message"), "Are you there?");
  assert.equal((await answers(page)).length, 3);
});

test("a phone on the network is asked for the key until it is right", async (t) => {
  const server = await serve(t, {
    replies: ["Hello."],
    flags: ["--api-key", "right", "--allow-host", "desk.test", "--effort", "none"],
  });
  const phone = { viewport: { width: 390, height: 800 }, hasTouch: true, isMobile: true };
  const page = await open(t, browser, server.url.replace("127.0.0.1", "desk.test"), phone);
  for (const [advice, key] of [
    ["Enter the key", "wrong"],
    ["That key is wrong", "right"],
  ]) {
    await page.waitForSelector(`#key-advice:has-text("${advice}")`);
    await page.getByLabel("API key").fill(key);
    await page.keyboard.press("Enter");
  }
  await page.waitForSelector('#model:has-text("8,192 tokens")');
  await ask(page, QUESTION);
  assert.deepEqual(await answers(page), ["Hello."]);
  await page.locator("[data-step]").first().tap();
  await page.waitForSelector("#tree svg");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
  // Only the server's own origin is let in, and not whatever else runs on that machine.
  const foreign = await post(server.url, {}, { Origin: "http://desk.test:1", Authorization: "Bearer right" });
  assert.equal(foreign.status, 403);
});

test("markup in a question, the reasoning, the answer or an error stays text", async (t) => {
  const markup = '<script>window.hacked = 1</script><img src=x onerror="window.hacked = 1"></div></svg> &amp; é';
  const { url } = await serve(t, { replies: [`Hm ${markup}\n</think>\n\n${markup}`] });
  const page = await open(t, browser, url);
  await configure(page, { Reasoning: "High" });
  await ask(page, markup);
  const shown = await page.locator(".question, .reasoning .tokens, .content").allTextContents();
  assert.deepEqual(shown, [markup, `Hm ${markup}`, markup]);
  await page.focus(".content");
  for (let step = 0; step < 12; step++) await page.keyboard.press("ArrowRight");
  await page.route("**/completions", (route) => route.fulfill({ status: 400, json: { error: { message: markup } } }));
  await ask(page, QUESTION);
  assert.equal(await page.textContent("#problem"), markup);
  assert.equal(await page.locator("body script, main img, aside img, footer img").count(), 0);
  assert.equal(await page.evaluate(() => window.hacked), undefined);
  const policy = (await fetch(url)).headers.get("content-security-policy");
  assert.ok(policy.startsWith("default-src 'none'") && !policy.includes("unsafe"));
});

test("an answer of 20,000 tokens is shown whole, in blocks that are cheap to lay out", async (t) => {
  // The tiny model would take minutes to say so much, so the page is sent a short real answer many times over.
  const { url } = await serve(t, { replies: [ENDLESS], flags: ["--effort", "none"] });
  const request = {
    messages: [{ role: "user", content: QUESTION }],
    max_tokens: 201,
    stream: true,
    draftree: { steps: true },
  };
  const chunks = await chunksOf(url, request);
  const body = `${chunks
    .map((chunk) => `data: ${JSON.stringify(chunk)}\n\n`)
    .join("")
    .repeat(100)}data: [DONE]\n\n`;
  const page = await open(t, browser, url);
  await page.route("**/completions", (route) => route.fulfill({ contentType: "text/event-stream", body }));
  await send(page, QUESTION);
  await page.waitForSelector('.summary:has-text("20,001 tokens")');
  await untilIdle(page);
  assert.deepEqual(await answers(page), [textOf(chunks).repeat(100)]);
  assert.ok(await page.$$eval(".content > div", (blocks) => blocks.every((block) => block.childNodes.length <= 1000)));
  await page.locator(".content > div:last-child [data-step]").last().click();
  await page.waitForSelector("#tree svg");
});
