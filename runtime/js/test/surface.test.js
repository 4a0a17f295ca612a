// What programs may rely on at run time. A later release may add to these lists, and never take from them.

import assert from "node:assert/strict";
import { test } from "node:test";
import * as compiled from "../dist/compiled.js";
import * as rlserve from "../dist/index.js";
import { inRepository } from "./browser.js";

const members = (object) =>
  Object.getOwnPropertyNames(Object.getPrototypeOf(object)).filter((name) => name !== "constructor");

test("the package offers what it has always offered, and nothing by accident", async () => {
  const policy = await rlserve.load(inRepository("examples/cartpole/cartpole.onnx"));
  const [agent, group] = [policy.agent(), policy.group(1)];
  const offered = {
    exports: Object.keys(rlserve),
    compiled: Object.keys(compiled),
    Policy: members(policy),
    Agent: members(agent),
    Group: members(group),
    Decision: Object.keys(await agent.act([0, 0, 0, 0])),
    GroupDecision: Object.keys(await group.act([[0, 0, 0, 0]])),
  };
  assert.deepEqual(Object.fromEntries(Object.entries(offered).map(([key, names]) => [key, names.sort().join(" ")])), {
    exports: "IncompatibleModelError InputError InvalidModelError RlserveError load readManifest",
    compiled: "IncompatibleModelError InputError InvalidModelError RlserveError load readManifest",
    Policy: "agent group manifest release restore",
    Agent: "act actSync id reset seed snapshot t",
    Group: "act actSync add addSnapshot ids remove reset seed snapshot",
    Decision: "action extras id logProb policyId seed t",
    GroupDecision: "action extras id logProb policyId seed t",
  });
});
