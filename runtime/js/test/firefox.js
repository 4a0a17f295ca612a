// Drives an installed Firefox over WebDriver BiDi. Playwright cannot: it sends a command that Firefox ESR lacks.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import WebSocket from "ws";
import { FIREFOX } from "./browser.js";

/** As `withChromium`, with a page that has only `goto`, `evaluate`, `click` and `setInputFiles`. */
export async function withFirefox(work) {
  const profile = await mkdtemp(join(tmpdir(), "firefox-"));
  const flags = ["--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"];
  const firefox = spawn(FIREFOX, flags, { stdio: ["ignore", "ignore", "pipe"] });
  const closed = new Promise((resolve) => firefox.on("close", resolve));
  try {
    await once(firefox, "spawn");
    const complaints = [];
    const send = await connect(await addressOf(firefox), complaints);
    await send("session.new", { capabilities: {} });
    await send("session.subscribe", { events: ["log.entryAdded"] });
    const { context } = await send("browsingContext.create", { type: "tab" });
    return await work(pageOf(send, context), complaints);
  } finally {
    firefox.kill();
    await closed;
    await rm(profile, { recursive: true, maxRetries: 3 });
  }
}

async function addressOf(firefox) {
  for await (const line of createInterface(firefox.stderr)) {
    const address = line.match(/BiDi listening on (ws\S+)/)?.[1];
    if (!address) continue;
    setImmediate(() => firefox.stderr.resume());
    return `${address}/session`;
  }
  throw new Error(`${FIREFOX} ended before it listened for WebDriver BiDi.`);
}

async function connect(address, complaints) {
  const socket = new WebSocket(address);
  await once(socket, "open");
  socket.on("message", (text) => {
    const message = JSON.parse(text);
    if (message.id) socket.emit(`reply ${message.id}`, message);
    else if (["error", "warn"].includes(message.params.level)) complaints.push(message.params.text);
  });
  let id = 0;
  return async (method, params) => {
    socket.send(JSON.stringify({ id: ++id, method, params }));
    const [reply] = await once(socket, `reply ${id}`, { signal: AbortSignal.timeout(120_000) });
    if (reply.error) throw new Error(`${method}: ${reply.message}`);
    return reply.result;
  };
}

function pageOf(send, context) {
  const run = async (expression) => {
    const reply = await send("script.evaluate", { expression, target: { context }, awaitPromise: true });
    if (reply.exceptionDetails) throw new Error(reply.exceptionDetails.text);
    return reply.result;
  };
  const find = (selector) => run(`document.querySelector(${JSON.stringify(selector)})`);
  return {
    goto: (url) => send("browsingContext.navigate", { context, url, wait: "complete" }),
    async evaluate(work, argument = null) {
      const { value } = await run(`Promise.resolve((${work})(${JSON.stringify(argument)})).then(JSON.stringify)`);
      return value && JSON.parse(value);
    },
    async click(selector) {
      const move = { type: "pointerMove", x: 0, y: 0, origin: { type: "element", element: await find(selector) } };
      const actions = [move, { type: "pointerDown", button: 0 }, { type: "pointerUp", button: 0 }];
      await send("input.performActions", { context, actions: [{ type: "pointer", id: "mouse", actions }] });
    },
    async setInputFiles(selector, path) {
      await send("input.setFiles", { context, element: await find(selector), files: [path] });
    },
  };
}
