// For benchmarks/hosts.py: node cost.js POLICY VECTORS ROUNDS
// The bare call has its tensors made beforehand, and asks for the same outputs.

import { readFileSync } from "node:fs";
import { InferenceSession, Tensor } from "onnxruntime-web";
import { load } from "../dist/index.js";
import { inputType } from "../dist/manifest.js";
import { layoutOf, pack } from "../dist/structure.js";

const [path, vectors, rounds] = process.argv.slice(2);
const policy = await load(path);
const { manifest } = policy;
const [step] = JSON.parse(readFileSync(vectors)).steps;
const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

const session = await InferenceSession.create(readFileSync(path));
const recorded = manifest.reference.steps[0];
const fetches = Object.keys(recorded.outputs).filter((name) => !manifest.extras.includes(name));
const feeds = {};
for (const [name, { dtype, shape, data }] of Object.entries(recorded.inputs)) {
  const values = new ARRAYS[dtype](Uint8Array.from(Buffer.from(data, "base64")).buffer);
  feeds[name] = new Tensor(values.slice(0, values.length / shape[0]), [1, ...shape.slice(1)]);
}

const agent = policy.agent();
const leaves = manifest.observations.map((entry) => ARRAYS[inputType(entry)].from(step.obs[entry.name][0]));
const obs = pack(layoutOf(manifest.observations), leaves);
const mask = Object.fromEntries(Object.entries(step.mask).map(([name, rows]) => [name, rows[0]]));
const sides = { rlserve: () => agent.act(obs, { mask }), bare: () => session.run(feeds, fetches) };
const cost = { rlserve: { us: [] }, bare: { us: [] } };
for (let round = 0; round < Number(rounds); round++) {
  for (const side in sides) {
    const start = performance.now();
    for (let call = 0; call < 20; call++) await sides[side]();
    cost[side].us.push((performance.now() - start) * 50);
  }
}
console.log(JSON.stringify(cost));
