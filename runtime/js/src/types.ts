import type { Sampling } from "./manifest.js";
import type { AgentId } from "./noise.js";

/** Nested arrays of the right shape, or one flat array in C order. */
export type Numbers = number | boolean | ArrayLike<number | bigint> | readonly Numbers[];

/** In the environment's structure: one array, or the object or list that the manifest's paths describe. */
export type Observation = Numbers | { readonly [key: string]: Observation } | readonly Observation[];

/** True or 1 where a choice is allowed: one array, or an object by action name. */
export type Mask = Numbers | { readonly [action: string]: Numbers | undefined };

export type Flat = Float32Array | Int32Array;

export type StateChoice = "reset" | "keep";

export interface Options extends Sampling {
  /** Left out, one is picked, and `.seed` shows it. */
  seed?: number;
  /** The number of the first decision. */
  t?: number;
  /** Temperature 0 and epsilon 0. */
  deterministic?: boolean;
  /** Names from the manifest's `extras`, to return with every decision. */
  extras?: readonly string[];
}

/** What one `act` decided. The arrays are the caller's. `A` is the caller's own type for the action. */
export interface Decision<A = unknown> {
  /** In the environment's structure. Each part is a flat typed array, or a number if its shape is `[]`. */
  action: A;
  logProb: number;
  extras: Record<string, Flat>;
  policyId: string;
  seed: number;
  id: AgentId;
  t: number;
}

/** As `Decision`, with one row after another in every array. */
export interface GroupDecision<A = unknown> {
  action: A;
  logProb: Float32Array;
  extras: Record<string, Flat>;
  policyId: string;
  seed: number[];
  id: AgentId[];
  t: number[];
}
