import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { gzipSync } from "node:zlib";
import { CHROMIUM, FIREFOX, inRepository, needs, withChromium, withPage, withServer } from "./browser.js";
import { withFirefox } from "./firefox.js";

const needsChromium = needs(CHROMIUM, "Install Chromium, or name it in CHROMIUM.");
const needsFirefox = needs(FIREFOX, "Install firefox-esr, or name a Firefox in FIREFOX.");
const RECURRENT = inRepository("tests/policies/recurrent.onnx");

/** Waits until an element's text matches, and returns it. */
async function until(page, selector, pattern) {
  for (const deadline = Date.now() + 90_000; ; await sleep(100)) {
    const text = await page.evaluate((selector) => document.querySelector(selector).textContent, selector);
    if (pattern.test(text)) return text;
    assert.ok(Date.now() < deadline, `${selector} never matched ${pattern}. It says: ${text}`);
  }
}

const withEmptyTab = (open, work) => withServer((address) => open((page, log) => work(page, address, log)));

function setTemperature(value) {
  document.querySelector("#temperature").value = value;
}

/** The number of separate carts, from their blue pixels. */
function cartsInCrowd() {
  const canvas = document.querySelector("#crowd canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const isBlue = (x, y) => data[4 * (y * canvas.width + x) + 2] > 200;
  let carts = 0;
  for (let y = 0; y < canvas.height; y++) {
    for (let x = 0; x < canvas.width; x++) {
      const isBottomLeft = isBlue(x, y) && !isBlue(x - 1, y) && !isBlue(x, y + 1) && !isBlue(x + 1, y + 1);
      if (isBottomLeft) carts++;
    }
  }
  return carts;
}

for (const [name, open, options] of [
  ["Chromium", withChromium, needsChromium],
  ["Firefox", withFirefox, needsFirefox],
]) {
  test(`in ${name}, the cart and the crowd stay up until pushed too often, with no console error`, options, () =>
    withEmptyTab(open, async (page, address, complaints) => {
      await page.goto(address);
      assert.match(await until(page, "#status", /for ([5-9]\d\d|\d{4}) steps|falls: [1-9]/), /falls: 0/);
      const shares = await page.evaluate(() => Array.from(document.querySelectorAll("progress"), (bar) => bar.value));
      assert.ok(Math.abs(shares[0] + shares[1] - 1) < 1e-5);
      const crowd = await until(page, "#crowd .status", /ms a frame/);
      const [frame, deciding, falls] = crowd.match(/[\d.]+/g).map(Number);
      assert.ok(frame >= deciding && frame > 0, crowd);
      assert.equal(falls, 0);
      assert.equal(await page.evaluate(cartsInCrowd), 200);

      await page.evaluate(setTemperature, 0);
      await until(page, "#probabilities", /100%/);
      await page.click("[data-push='1']");
      await page.evaluate(() => {
        for (let push = 0; push < 5; push++) document.querySelector("[data-push='1']").click();
      });
      await until(page, "#status", /falls: [1-9]/);
      await until(page, "#crowd .status", /falls: 2\d\d/);
      assert.deepEqual(complaints, []);
    }),
  );

  test(`in ${name}, the chooser takes .onnx and .wasm, and then the same file again`, options, () =>
    withEmptyTab(open, async (page, address, complaints) => {
      await page.goto(address);
      await until(page, "#status", /Up for/);
      const chooser = () => {
        const { accept, files } = document.querySelector("#drop input");
        return { accept, held: files.length };
      };
      const compiled = inRepository("examples/cartpole/cartpole.wasm");
      for (const [file, shown] of [
        [RECURRENT, /^recurrent.onnx.*memory: float32/],
        [compiled, /^cartpole.wasm.*theta_dot/],
        [compiled, /^cartpole.wasm.*theta_dot/],
      ]) {
        await page.evaluate(() => document.querySelector("#manifest").replaceChildren());
        await page.setInputFiles("#drop input", file);
        await until(page, "#manifest", shown);
        // A browser reports no change when the chooser is given the file that it still holds.
        assert.deepEqual(await page.evaluate(chooser), { accept: ".onnx,.wasm", held: 0 });
      }
      assert.deepEqual(complaints, []);
    }),
  );
}

test("the whole download is under 60 kB gzipped, and has no onnxruntime", needsChromium, (t) =>
  withEmptyTab(withChromium, async (page, address) => {
    const requests = [];
    page.on("request", (request) => requests.push(request));
    await page.goto(address);
    await page.setInputFiles("#drop input", RECURRENT);
    await until(page, "#manifest", /^recurrent.onnx/);
    await until(page, "#crowd .status", /ms a frame/);

    const paths = requests.map((request) => request.url().replace(address, "/"));
    assert.ok(paths.includes("/cartpole.wasm") && paths.includes("/rlserve/compiled.js"), String(paths));
    assert.doesNotMatch(String(paths), /onnx|\bort\b|http/);
    let size = 0;
    for (const request of requests) size += gzipSync(await (await request.response()).body()).length;
    t.diagnostic(`${size} bytes gzipped, in ${requests.length} responses`);
    assert.ok(size < 60_000, `${size} bytes`);
  }),
);

test("a file chosen while the policy loads stays on show", needsChromium, () =>
  withEmptyTab(withChromium, async (page, address) => {
    const held = new Promise((resolve) => page.route("**/cartpole.wasm", resolve));
    await page.goto(address);
    await page.setInputFiles("#drop input", RECURRENT);
    await until(page, "#manifest", /^recurrent.onnx/);
    await (await held).continue();
    await until(page, "#status", /Up for/);
    assert.equal(await page.textContent("#manifest h2"), "recurrent.onnx");
  }),
);

for (const [path, said] of [
  ["cartpole.wasm", /cannot play. Cannot read cartpole.wasm: HTTP 404/],
  ["rlserve/compiled.js", /A script did not load/],
]) {
  test(`without ${path}, the page says so and stops saying Loading`, needsChromium, () =>
    withEmptyTab(withChromium, async (page, address) => {
      await page.route(`**/${path}`, (route) => route.fulfill({ status: 404 }));
      await page.goto(address);
      assert.match(await until(page, "#status", /^(?!Loading)/), said);
    }),
  );
}

test("a trainer is named only when the file names one", needsChromium, () =>
  withPage(async (page) => {
    const trainer = () => page.locator("tr", { hasText: "trained by" }).locator("td").textContent();
    assert.match(await trainer(), /^rlserve [\d.]+ ppo CartPole-v1$/);
    await page.setInputFiles("#drop input", RECURRENT);
    await until(page, "#manifest", /^recurrent.onnx/);
    assert.equal(await trainer(), "not stated");
  }),
);

test("a dropped file's manifest is shown as text, and a bad file is refused by name", needsChromium, () =>
  withPage(async (page, complaints) => {
    const markup = "<img src=x>";
    let text = readFileSync(inRepository("examples/cartpole/cartpole.onnx"), "latin1");
    text = text.replace('"x_dot","theta","theta_dot"', `"${markup}","the","dot"`.padEnd(27)); // The same length.
    const blank = text.replace(/(?<="sha256":")\w+/, "0".repeat(64));
    text = text.replace(/(?<="sha256":")\w+/, createHash("sha256").update(blank, "latin1").digest("hex"));
    const drop = async (name, bytes) => {
      const transfer = ([name, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(bytes)], name));
        return data;
      };
      await page.dispatchEvent("#drop", "drop", { dataTransfer: await page.evaluateHandle(transfer, [name, bytes]) });
    };

    await drop("<b>mine</b>.onnx", [...Buffer.from(text, "latin1")]);
    await page.locator("#manifest h2", { hasText: "<b>mine</b>.onnx" }).waitFor();
    assert.ok((await page.textContent("#manifest table")).includes(markup));
    await drop("<i>cut</i>.onnx", [...Buffer.from(text, "latin1").subarray(0, 999)]);
    await page.locator("#error", { hasText: "<i>cut</i>.onnx is truncated" }).waitFor();
    assert.equal(await page.locator("img, b, i").count(), 0);

    await page.setInputFiles("#drop input", RECURRENT);
    await page.locator("#manifest table", { hasText: "memory: float32 [8]" }).waitFor();
    assert.ok(await page.isHidden("#error"));
    assert.deepEqual(complaints, []);
    for (const path of ["rlserve/..%2f..%2fpackage.json", "constructor/index.html", "absent.js"]) {
      assert.equal((await fetch(page.url() + path)).status, 404);
    }
  }),
);
