import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { CHROMIUM, inRepository, withPage } from "./browser.js";

const skip = !existsSync(CHROMIUM) && process.env.CI !== "true" && "Install Chromium, or name it in CHROMIUM.";
const counts = async (page) => (await page.textContent("#status")).match(/\d+/g).map(Number);
const until = (page, pattern) => page.locator("#status", { hasText: pattern }).waitFor({ timeout: 120_000 });

test("the page keeps the pole up for 500 steps, with no console error", { skip }, () =>
  withPage(async (page, complaints) => {
    await until(page, /for ([5-9]\d\d|\d{4}) steps|falls: [1-9]/);
    assert.equal((await counts(page))[1], 0);
    const shares = await page.$$eval("progress", (bars) => bars.map((bar) => bar.value));
    assert.ok(Math.abs(shares[0] + shares[1] - 1) < 1e-5);

    await page.fill("#temperature", "0");
    await page.locator("#probabilities", { hasText: "100%" }).waitFor();
    await page.getByText("Right →").click({ clickCount: 20 });
    await until(page, /falls: [1-9]/);
    assert.deepEqual(complaints, []);
  }),
);

test("a dropped file's manifest is shown as text, and a bad file is refused by name", { skip }, () =>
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

    await page.setInputFiles("#drop input", inRepository("tests/policies/recurrent.onnx"));
    await page.locator("#manifest table", { hasText: "memory: float32 [8]" }).waitFor();
    assert.ok(await page.isHidden("#error"));
    assert.deepEqual(complaints, []);
    for (const path of ["rlserve/..%2f..%2fpackage.json", "constructor/index.html", "absent.js"]) {
      assert.equal((await fetch(page.url() + path)).status, 404);
    }
  }),
);
