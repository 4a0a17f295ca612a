import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const inRepository = (path) => fileURLToPath(new URL(`../../../${path}`, import.meta.url));

export const CHROMIUM = process.env.CHROMIUM ?? "/usr/bin/chromium";
export const FIREFOX = process.env.FIREFOX ?? "/usr/bin/firefox-esr";

/** A test's options: without the program it is skipped, except in CI, where it fails. */
export function needs(program, advice) {
  return { skip: !existsSync(program) && process.env.CI !== "true" && advice };
}

/** Serves the example page while `work` runs, and gives it the address. */
export async function withServer(work) {
  const server = spawn(process.execPath, [inRepository("examples/cartpole/serve.mjs"), "0"]);
  try {
    return await work(String(await once(server.stdout, "data")).match(/http\S+/)[0]);
  } finally {
    server.kill();
  }
}

/** Gives `work` an empty tab, and the console's errors and warnings so far. */
export async function withChromium(work, options = {}) {
  const browser = await chromium.launch({ executablePath: CHROMIUM });
  try {
    const page = await browser.newPage(options);
    const complaints = [];
    page.on("pageerror", (error) => complaints.push(error.message));
    page.on("console", (line) => ["error", "warning"].includes(line.type()) && complaints.push(line.text()));
    return await work(page, complaints);
  } finally {
    await browser.close();
  }
}

/** As `withChromium`, with the example page open and playing. */
export function withPage(work, options = {}) {
  return withServer((address) =>
    withChromium(async (page, complaints) => {
      await page.goto(address);
      await page.getByText("Up for").waitFor();
      return work(page, complaints);
    }, options),
  );
}
