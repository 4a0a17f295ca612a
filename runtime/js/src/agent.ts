import { checkKeys } from "./errors.js";
import type { Sampling } from "./manifest.js";
import type { AgentId } from "./noise.js";
import type { Roster } from "./roster.js";
import type { Live } from "./step.js";
import type { Decision, Mask, Observation } from "./types.js";

const CALL_KEYS = ["mask", "temperature", "epsilon"];

/** A stream of noise and a recurrent state, acting one observation at a time. Made by `Policy.agent`. */
export class Agent<A = unknown> {
  readonly #roster: Roster;
  readonly #member: Live;

  constructor(roster: Roster) {
    this.#roster = roster;
    this.#member = roster.find()[0];
  }

  get seed(): number {
    return this.#member.seed;
  }

  get id(): AgentId {
    return this.#member.id;
  }

  /** The number of the next decision. An episode's reset does not rewind it. */
  get t(): number {
    return this.#member.t;
  }

  /** Decides on one raw observation, and advances the state and the noise. A failed call changes neither. */
  async act(obs: Observation, call: Sampling & { mask?: Mask } = {}): Promise<Decision<A>> {
    checkKeys("The second argument of act", call, CALL_KEYS);
    const { action, logProb, extras, policyId, t } = await this.#roster.act(obs, call);
    return { action: action as A, logProb: logProb[0], extras, policyId, seed: this.seed, id: this.id, t: t[0] };
  }

  /** Starts a new episode: the recurrent state goes back to zeros. */
  reset(): void {
    this.#roster.reset();
  }

  /** All that `Policy.restore` or `Group.addSnapshot` needs to go on as this agent would, here or in Python. */
  snapshot(): Uint8Array {
    return this.#roster.snapshot();
  }
}
