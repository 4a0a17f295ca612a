/** What runs a policy: onnxruntime for an `.onnx` file, or the module itself for a `.wasm` file. */

import type { Action, Manifest } from "./manifest.js";
import type { Word } from "./noise.js";
import type { Member } from "./snapshot.js";
import type { Layout } from "./structure.js";
import type { Flat } from "./types.js";

export interface Live extends Member {
  key: Word;
}

/** Checked copies of one call's inputs, with a row for each member. Lists are in the manifest's order. */
export interface Step {
  members: readonly Live[];
  observations: (Flat | Uint8Array)[];
  /** For each discrete action. One that is absent allows everything. */
  masks: (Float32Array | undefined)[];
  temperature: number[];
  epsilon: number[];
  resets: ArrayLike<number> | undefined;
}

export interface Results {
  actions: Flat[];
  extras: Flat[];
  logProb: Float32Array;
  /** It may be overwritten by the engine's next step. */
  state: Float32Array[];
}

/** Neither kind of run changes a member. */
export interface Engine {
  run(step: Step, extras: readonly string[]): Promise<Results>;
  runSync?(step: Step, extras: readonly string[]): Results;
  release(): Promise<void>;
}

/** Opens a file whose manifest has been read. With `verify`, it replays the reference trajectory. */
export type Open = (
  bytes: Uint8Array<ArrayBuffer>,
  manifest: Manifest,
  name: string,
  verify: boolean,
) => Promise<Engine>;

/** What a policy's agents and groups share. */
export interface Loaded {
  /** Undefined once the policy is released. */
  engine: Engine | undefined;
  manifest: Manifest;
  discrete: Action[];
  observationLayout: Layout;
  actionLayout: Layout;
}
