// Times the example page in Chromium and Firefox: node benchmarks/compiled/page.mjs [RUNS]
// Each run is a new browser with an empty cache. It exits with 1 if a median first action is over the budget.

import { setTimeout as sleep } from "node:timers/promises";
import { withChromium, withServer } from "../../runtime/js/test/browser.js";
import { withFirefox } from "../../runtime/js/test/firefox.js";

const RUNS = Number(process.argv[2] ?? 5);
const BUDGET_MS = 50;
const SETTLE_MS = 5000; // A browser that has just started is still busy with itself.

/** From the call of `load` to the first decision. It includes the download, the checksum and the self-test. */
async function firstAction() {
  const imports = { "@noble/hashes/": "/noble-hashes/" };
  const map = Object.assign(document.createElement("script"), { type: "importmap", text: JSON.stringify({ imports }) });
  document.head.append(map);
  const { load } = await import("/rlserve/compiled.js");
  const began = performance.now();
  const policy = await load("/cartpole.wasm");
  policy.agent({ extras: ["probs__action"] }).actSync([0, 0, 0, 0]);
  return performance.now() - began;
}

async function measure(page, address) {
  await page.goto(`${address}style.css`); // The page's origin, with none of its code run.
  await sleep(SETTLE_MS);
  const first = await page.evaluate(firstAction);
  await page.goto(address);
  await sleep(SETTLE_MS);
  const status = await page.evaluate(() => document.querySelector("#crowd .status").textContent);
  const [frame, deciding] = status.match(/[\d.]+/g).map(Number);
  return { first, frame, deciding };
}

function summary(runs, key) {
  const sorted = runs.map((run) => run[key]).sort((a, b) => a - b);
  const median = sorted[sorted.length >> 1];
  return { median, text: `${median.toFixed(2)} ms (${sorted[0].toFixed(2)} to ${sorted.at(-1).toFixed(2)})` };
}

await withServer(async (address) => {
  for (const [name, open] of Object.entries({ Chromium: withChromium, Firefox: withFirefox })) {
    const runs = [];
    while (runs.length < RUNS) runs.push(await open((page) => measure(page, address)));
    const [first, frame, deciding] = ["first", "frame", "deciding"].map((key) => summary(runs, key));
    console.log(`${name}, median of ${RUNS}\n  first action     ${first.text}`);
    console.log(`  crowd, a frame   ${frame.text}\n  of it, deciding  ${deciding.text}`);
    if (first.median >= BUDGET_MS) process.exitCode = 1;
  }
});
