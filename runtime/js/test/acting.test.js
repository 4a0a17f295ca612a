// What needs no Python. tests/hosts compares this package with the Python runtime.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { load } from "../dist/index.js";
import { agentKey, fillNoise } from "../dist/noise.js";
import { inRepository } from "./browser.js";

const stored = (name) => inRepository(`tests/policies/${name}.onnx`);
const policy = await load(stored("recurrent"));
const obs = (x = 0.1) => ({ joints: [x, 0.2, -0.3], Camera: Uint8Array.of(0, 9, 200, 255), gear: -1 });
const mask = [true, true, false, true, false];
const stacked = (...xs) => ({
  joints: xs.map((x) => obs(x).joints),
  Camera: xs.map(() => obs().Camera),
  gear: xs.map(() => -1),
});

test("noise is SplitMix64, as BigInt computes it", () => {
  const wrap = (value) => BigInt.asUintN(64, value);
  const draw = (key, index) => {
    let z = wrap(key + 0x9e3779b97f4a7c15n * (BigInt(index) + 1n));
    z = wrap((z ^ (z >> 30n)) * 0xbf58476d1ce4e5b9n);
    z = wrap((z ^ (z >> 27n)) * 0x94d049bb133111ebn);
    return z ^ (z >> 31n);
  };
  const edges = [0, 1, 2 ** 31 - 1, 2 ** 31, 2 ** 32 - 1, 2 ** 32, 2 ** 53 - 1];
  const counters = [...edges, ...Array.from({ length: 18 }, (_, i) => Number(draw(1n, i) >> 11n))];
  const out = new Float32Array(4);
  for (const [seed, id, t] of counters.flatMap((a) => counters.flatMap((b) => counters.map((c) => [a, b, c])))) {
    fillNoise(agentKey(seed, id), t, 4, out, 0);
    const key = draw(draw(BigInt(seed), id), t);
    assert.deepEqual(
      [...out],
      [0, 1, 2, 3].map((j) => (Number(draw(key, j) >> 41n) + 0.5) / 2 ** 23),
    );
  }
  fillNoise(agentKey(7, "player-1"), 0, 1, out, 0);
  assert.equal(out[0] * 2 ** 23, 7713056.5);
});

test("a member of a group acts as it would alone, through subsets, resets and changes of members", async () => {
  const [group, agent] = [policy.group(["a", 1, "1"], { seed: 3 }), policy.agent({ seed: 3, id: "1" })];
  const same = async (call, row, ...xs) => {
    const [many, one] = [
      await group.act(stacked(...xs), { ...call, mask: xs.map(() => mask) }),
      await agent.act(obs(xs[row]), { mask }),
    ];
    assert.deepEqual([many.action.move[row], many.t[row], many.id[row]], [one.action.move, one.t, "1"]);
    assert.ok(Math.abs(many.action.aim[2 * row] - one.action.aim[0]) < 1e-6);
  };
  await same({}, 2, 0.1, 0.2, 0.3);
  await same({ ids: ["1", "a"] }, 0, 0.4, 0.5);
  const saved = group.snapshot(["1"]);
  group.remove(["1", 1]);
  group.add([9]);
  group.addSnapshot(saved);
  assert.deepEqual(group.ids, ["a", 9, "1"]);
  await same({ temperature: [0, 2, 1] }, 2, 0.6, 0.7, 0.8);
  agent.reset();
  await same({ reset: [false, false, true] }, 2, 0.9, 1, 1.1);
  assert.equal((await group.act(stacked(), { ids: [], mask: [] })).action.move.length, 0);
});

test("bad input is refused by name, and changes nothing", async () => {
  const group = policy.group(2, { seed: 1 });
  const [good, masks] = [stacked(0.1, 0.2), [mask, mask]];
  await group.act(good, { mask: masks });
  const before = group.snapshot();
  for (const [given, call, message, ids = []] of [
    [stacked(0.1, Number.NaN), {}, /"joints" is NaN at element 0 \("hip"\) in row 1/, [1]],
    [stacked(1e39, 0), {}, /finite float32/, [0]],
    [stacked(0.1), {}, /shape \[2,3\]/],
    [stacked("0.1", 0), {}, /must be numbers/],
    [stacked(null, 0), {}, /must be numbers/],
    [
      {
        ...good,
        joints: [
          [1, 2],
          [3, 4],
          [5, 6],
        ],
      },
      {},
      /shape \[2,3\]/,
    ],
    [{ ...good, gear: [0, 2] }, {}, /from \[-1\] to \[1\]/, [1]],
    [{ ...good, Camera: new Float32Array(8).fill(0.5) }, {}, /not scaled/, [0, 1]],
    [{ ...good, speed: 1 }, {}, /exactly/],
    [good, { mask: undefined }, /trained with masks/],
    [good, { mask: [mask, [0, 0, 0, 0, 0]] }, /allows nothing in row 1/, [1]],
    [good, { mask: { aim: masks } }, /not a discrete action/],
    [good, { masks }, /unknown key "masks"/],
    [good, { ids: [0, 0] }, /repeated/, [0]],
    [good, { ids: [0, "1"] }, /lacks the ids/, ["1"]],
    [good, { reset: [0, 2] }, /true or false/, [1]],
    [good, { temperature: -1 }, /at least 0/],
    [good, { epsilon: [0, "1"] }, /must be numbers/],
  ]) {
    await assert.rejects(group.act(given, { mask: masks, reset: true, ...call }), { name: "InputError", message, ids });
  }
  assert.deepEqual(group.snapshot(), before);
  for (const options of [{ seed: -1 }, { id: 0.5 }, { id: "\ud800" }, { extras: ["valve"] }, { sed: 1 }]) {
    assert.throws(() => policy.agent(options), { name: "InputError" });
  }
});

test("what the network cannot compute is not an action", async () => {
  const agent = (await load(stored("deterministic"))).agent();
  await assert.rejects(agent.act([1e20, 0]), /computed NaN or infinity in row 0/);
  await assert.rejects(agent.act([0, 0], { temperature: 1 }), /no effect/);
  assert.equal(agent.t, 0);
});

test("an agent refuses calls until its step is awaited, and has already copied its inputs", async () => {
  const [agent, twin, joints] = [policy.agent({ seed: 1 }), policy.agent({ seed: 1 }), Float32Array.of(0.1, 0.2, -0.3)];
  const pending = Promise.all([agent.act({ ...obs(), joints }, { mask }), twin.act(obs(), { mask })]);
  joints.fill(Number.NaN);
  assert.throws(() => agent.reset(), /Await act/);
  await assert.rejects(agent.act(obs(), { mask }), /Await act/);
  assert.deepEqual(...(await pending));
});

test("calls on several agents and policies may overlap in any way", async () => {
  const other = await load(stored("retrained"));
  const play = async (policy, delay) => {
    const [agent, actions] = [policy.agent({ seed: 1 }), []];
    for (let step = 0; step < 20; step++) {
      for (let tick = 0; tick < delay; tick++) await null;
      actions.push((await agent.act(obs(), { mask })).action);
    }
    return actions;
  };
  const alone = [await play(policy, 0), await play(other, 0)];
  const together = [0, 1, 2, 3, 4, 5].map((delay) => play(delay % 2 ? other : policy, delay));
  await load(stored("gaussian"));
  assert.deepEqual(await Promise.all(together), [...alone, ...alone, ...alone]);
});

test("loading copies its bytes, and a released policy says that it is", async () => {
  const bytes = readFileSync(stored("gaussian"));
  await assert.rejects(load(bytes, { verify: null }), /true or false/);
  const loading = load(bytes);
  bytes.fill(0);
  const [loaded, given] = [await loading, [0, 0, 1, 1]];
  const [first] = await Promise.all([loaded.agent().act(given), loaded.release(), loaded.release()]);
  assert.equal(first.t, 0);
  await assert.rejects(loaded.agent().act(given), /has been released/);
});

test("another policy's state is not taken in silence, and a damaged snapshot not at all", async () => {
  const [agent, retrained] = [policy.agent(), await load(stored("retrained"))];
  await agent.act(obs(), { mask });
  const saved = agent.snapshot();
  assert.throws(() => retrained.restore(saved), { name: "IncompatibleModelError", message: /mid-episode/ });
  assert.equal(retrained.restore(saved, { state: "keep" }).t, 1);
  for (let at = 8; at < saved.length; at++) {
    assert.throws(() => policy.restore(saved.with(at, saved[at] ^ 1)), /damaged/);
    assert.throws(() => policy.restore(saved.subarray(0, at)), { name: "InputError" });
  }
});

for (const [release, file] of [
  ["0.1.0", "policy.onnx"],
  ["0.2.0", "policy.onnx"],
  ["0.2.0", "policy.wasm"],
]) {
  test(`release ${release}'s ${file} meets its contract, and its snapshots go on`, async () => {
    const frozen = (name) => readFileSync(inRepository(`tests/frozen/${release}/${name}`));
    const old = await load(frozen(file), { expect: JSON.parse(frozen("contract.json")) });
    const agent = old.restore(frozen("agent.snapshot"));
    for (const action of JSON.parse(frozen("expected.json")).agent.actions) {
      assert.equal((await agent.act([0.1, 0.1, 0.1, 0.1])).action, action);
    }
    assert.ok(old.restore(frozen("group.snapshot")).ids.length > 1);
  });
}

test("an id that is added again goes on from its t, through a snapshot too", async () => {
  const group = policy.group(["a", "b"], { seed: 7 });
  await group.act(stacked(0.1, 0.2), { mask: [mask, mask] });
  group.remove(["a"]);
  for (const each of [policy.restore(group.snapshot()), group]) {
    each.add(["a", "c"]);
    const { t } = await each.act(stacked(0.1, 0.2, 0.3), { mask: [mask, mask, mask] });
    assert.deepEqual([...t], [1, 1, 0]);
  }
});
