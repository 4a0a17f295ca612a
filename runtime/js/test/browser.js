import { spawn } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const inRepository = (path) => fileURLToPath(new URL(`../../../${path}`, import.meta.url));

export const CHROMIUM = process.env.CHROMIUM ?? "/usr/bin/chromium";

/** Serves the example page, and opens it. `work` also gets the console's errors and warnings so far. */
export async function withPage(work, options = {}) {
  const server = spawn(process.execPath, [inRepository("examples/cartpole/serve.mjs"), "0"]);
  const address = String(await once(server.stdout, "data")).match(/http\S+/)[0];
  let browser;
  try {
    browser = await chromium.launch({ executablePath: CHROMIUM });
    const page = await browser.newPage(options);
    const complaints = [];
    page.on("pageerror", (error) => complaints.push(error.message));
    page.on("console", (line) => ["error", "warning"].includes(line.type()) && complaints.push(line.text()));
    await page.goto(address);
    await page.getByText("Up for").waitFor();
    await work(page, complaints);
  } finally {
    await browser?.close();
    server.kill();
  }
}
