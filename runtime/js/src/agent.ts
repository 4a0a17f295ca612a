import type { Live, Results } from "./engine.js";
import { checkKeys } from "./errors.js";
import { hasLogProb, type Sampling } from "./manifest.js";
import type { AgentId } from "./noise.js";
import type { Roster } from "./roster.js";
import { pack } from "./structure.js";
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
    return this.#roster.act(obs, call, undefined, decisionOf) as Promise<Decision<A>>;
  }

  /** `act` with no promise, for a game's frame. It needs a `.wasm` policy. */
  actSync(obs: Observation, call: Sampling & { mask?: Mask } = {}): Decision<A> {
    checkKeys("The second argument of actSync", call, CALL_KEYS);
    return this.#roster.actSync(obs, call, undefined, decisionOf) as Decision<A>;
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

function decisionOf(roster: Roster, members: readonly Live[], results: Results): Decision {
  const { manifest, actionLayout } = roster.loaded;
  const { seed, id, t } = members[0];
  const parts = results.actions.map((values, index) => (manifest.actions[index].shape.length ? values : values[0]));
  const action = pack(actionLayout, parts);
  return {
    action,
    logProb: hasLogProb(manifest) ? results.logProb[0] : NaN,
    extras: roster.extrasIn(results),
    policyId: manifest.id,
    seed,
    id,
    t: t - 1,
  };
}
