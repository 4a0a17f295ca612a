// Uses the server's /docs page as a person would: node docs_page.mjs URL TOKEN
import assert from "node:assert/strict";
import { withChromium } from "../../runtime/js/test/browser.js";

const [address, token] = process.argv.slice(2);

await withChromium(async (page) => {
  const says = (locator, text) => locator.filter({ hasText: text }).waitFor();
  const [notice, answer] = [page.getByRole("alert"), page.getByRole("status", { name: "Reply to POST /act" })];
  const [body, send] = [page.getByLabel("Body of POST /act"), page.getByRole("button", { name: "Send POST /act" })];
  const enter = async (text) => {
    await page.getByLabel("Bearer token").fill(text);
    await page.keyboard.press("Enter");
  };

  await page.goto(`${address}/docs`);
  await says(notice, "needs its token");
  await enter("wrong");
  await says(notice, "That token is wrong.");
  await enter("wröng€");
  await says(notice, "not ASCII");
  await enter(token);
  assert.deepEqual(JSON.parse(await body.inputValue()), { obs: { country: "DE", basket: 0 } });
  assert.equal(await notice.textContent(), "");

  await body.fill('{"obs": {"country": "<b>DE</b>", "basket": 1}}');
  await send.click();
  await says(answer, 'cannot be \\"<b>DE</b>\\"');
  await body.fill('{"obs": {"country": "FR", "basket": 1}}');
  await send.click();
  await says(answer, '"label"');

  await page.route("**/act", (route) => route.abort());
  await send.click();
  await says(answer, "did not answer");
  assert.doesNotMatch(await answer.textContent(), /label/);

  await page.getByRole("button", { name: "Send POST /reward" }).click();
  await says(page.getByRole("status", { name: "Reply to POST /reward" }), '"recorded": 1');
});
