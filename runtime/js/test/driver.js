// Lets the tests in tests/hosts use this package: node driver.js node|chromium < JOBS
// A job has a `policy` path, `vectors`, and optionally a `snapshot` and `alone`. The results are printed as JSON.

import { readFileSync } from "node:fs";
import * as rlserve from "../dist/index.js";
import { withPage } from "./browser.js";
import { play } from "./play.js";

const jobs = JSON.parse(readFileSync(0, "utf8"));
const results = [];
if (process.argv[2] === "node") {
  for (const { policy, vectors, snapshot, alone } of jobs) {
    results.push(await play(rlserve, policy, vectors, { snapshot: snapshot && Uint8Array.from(snapshot), alone }));
  }
} else {
  await withPage(async (page) => {
    await page.route("**/play.js", (route) => route.fulfill({ path: `${import.meta.dirname}/play.js` }));
    for (const { policy, vectors } of jobs) {
      await page.route("**/job.onnx", (route) => route.fulfill({ path: policy }));
      const inPage = async (text) => {
        const [rlserve, { play }] = await Promise.all([import("rlserve"), import("/play.js")]);
        return JSON.stringify(await play(rlserve, "job.onnx", JSON.parse(text)));
      };
      results.push(JSON.parse(await page.evaluate(inPage, JSON.stringify(vectors))));
    }
  });
}
console.log(JSON.stringify(results));
