/** `rlserve/compiled`: the package without onnxruntime, so that a bundler leaves that out. */

import { InputError } from "./errors.js";
import type { Source } from "./file.js";
import { type LoadOptions, loadWith } from "./load.js";
import type { Policy } from "./policy.js";

export type { Agent } from "./agent.js";
export type { Contract } from "./contract.js";
export { IncompatibleModelError, InputError, InvalidModelError, RlserveError } from "./errors.js";
export { readManifest } from "./file.js";
export type { Group } from "./group.js";
export type { Action, Entry, Manifest } from "./manifest.js";
export type { AgentId } from "./noise.js";
export type { Policy } from "./policy.js";
export type { Decision, GroupDecision, Options } from "./types.js";

/** Opens a `.wasm` policy: a URL, a path in Node, a `File`, or bytes. */
export function load(source: Source, options: LoadOptions = {}): Promise<Policy> {
  return loadWith(refuseOnnx, source, options);
}

function refuseOnnx(_bytes: unknown, _manifest: unknown, name: string): never {
  throw new InputError(
    `${name} is ONNX, which "rlserve/compiled" does not run. ` +
      'Compile it with `rlserve compile --target wasm`, or import load from "rlserve".',
  );
}
