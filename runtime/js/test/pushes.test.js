// The example's policy in the example's physics, with no browser.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import * as cartpole from "../../../examples/cartpole/cartpole.js";
import { load } from "../dist/index.js";
import { inRepository } from "./browser.js";

const example = (name) => inRepository(`examples/cartpole/${name}`);
const temperature = Number(readFileSync(example("index.html"), "utf8").match(/id="temperature".*value="(.*?)"/)[1]);
const STARTS = 500;
const stepsIn = (seconds) => Math.round(seconds / cartpole.PERIOD);

/** Plays for up to 4 s, is pushed, and plays 12 s more. */
function pushed(agent, direction) {
  const wait = stepsIn(4 * Math.random());
  let [state, degrees] = [cartpole.start(), 0];
  for (let step = 0; step < wait + stepsIn(12); step++) {
    if (step === wait) state = cartpole.push(state, direction);
    state = cartpole.step(state, agent.actSync(state).action);
    if (cartpole.hasFallen(state)) return { fell: true };
    if (step >= wait) degrees = Math.max(degrees, (direction * state[2] * 180) / Math.PI);
  }
  return { fell: false, degrees, distance: Math.abs(state[0]) };
}

for (const [name, direction] of Object.entries({ left: -1, right: 1 })) {
  test(`a push ${name} tilts the pole, and 12 s later the cart is back near the middle`, async () => {
    const policy = await load(example("cartpole.wasm"));
    const games = Array.from({ length: STARTS }, () => pushed(policy.agent({ temperature }), direction));
    const share = (holds) => games.filter(holds).length / STARTS;
    const recovered = share(({ fell, distance }) => !fell && distance < 0.5);
    const tilted = share(({ degrees }) => degrees > 4);
    assert.ok(recovered >= 0.99, `${recovered} recovered`);
    assert.ok(tilted >= 0.9, `${tilted} tilted`);
  });
}

test("cartpole.wasm is cartpole.onnx, compiled", async () => {
  const policies = await Promise.all(["cartpole.wasm", "cartpole.onnx"].map((name) => load(example(name))));
  assert.equal(policies[0].manifest.id, policies[1].manifest.id);

  const observations = Float32Array.from({ length: 4 * STARTS }, (_, index) => 0.2 * Math.sin(index ** 2));
  const act = (policy) => policy.group(STARTS, { seed: 0, extras: ["probs__action"] }).act(observations);
  const [compiled, source] = await Promise.all(policies.map(act));
  assert.deepEqual(compiled.action, source.action);
  assert.deepEqual(new Set(compiled.action), new Set([0, 1]));
  const gaps = compiled.extras.probs__action.map((share, index) =>
    Math.abs(share - source.extras.probs__action[index]),
  );
  assert.ok(Math.max(...gaps) < 1e-5);
});
