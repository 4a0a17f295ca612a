import type { Live, Results } from "./engine.js";
import { checkKeys } from "./errors.js";
import { hasLogProb } from "./manifest.js";
import type { AgentId } from "./noise.js";
import type { Roster } from "./roster.js";
import { carried, decode } from "./snapshot.js";
import { pack } from "./structure.js";
import type { GroupDecision, Mask, Numbers, Observation, StateChoice } from "./types.js";

const CALL_KEYS = ["mask", "ids", "reset", "temperature", "epsilon"];

export interface GroupCall {
  mask?: Mask;
  /** The acting agents, in the order of the rows. The default is `group.ids`. */
  ids?: Iterable<AgentId>;
  /** True in the rows whose observation starts a new episode. */
  reset?: Numbers;
  /** For this call only: one number, or one for each row. */
  temperature?: Numbers;
  epsilon?: Numbers;
}

/** Many agents that act in one batch, each exactly as it would alone. Made by `Policy.group`. */
export class Group<A = unknown> {
  readonly #roster: Roster;

  constructor(roster: Roster) {
    this.#roster = roster;
  }

  get seed(): number {
    return this.#roster.seed;
  }

  /** The agents, in the order in which they were added. */
  get ids(): AgentId[] {
    return [...this.#roster.members.keys()];
  }

  /** Decides for every agent, or for `ids` alone. A failed call changes no agent. */
  async act(obs: Observation, call: GroupCall = {}): Promise<GroupDecision<A>> {
    checkKeys("The second argument of act", call, CALL_KEYS);
    return this.#roster.act(obs, call, call.ids, decisionOf) as Promise<GroupDecision<A>>;
  }

  /** `act` with no promise, for a game's frame. It needs a `.wasm` policy. */
  actSync(obs: Observation, call: GroupCall = {}): GroupDecision<A> {
    checkKeys("The second argument of actSync", call, CALL_KEYS);
    return this.#roster.actSync(obs, call, call.ids, decisionOf) as GroupDecision<A>;
  }

  /** Starts a new episode for every agent, or for `ids` alone. */
  reset(ids?: Iterable<AgentId>): void {
    this.#roster.reset(ids);
  }

  /** Adds new agents at decision `t`: by default 0, or where an id that was removed had got to. */
  add(ids: Iterable<AgentId>, options: { t?: number } = {}): void {
    checkKeys("The second argument of add", options, ["t"]);
    this.#roster.create(ids, options.t ?? undefined);
  }

  /** Adds a snapshot's agents, which go on with their own seed, `t`, sampling settings and state. */
  addSnapshot(snapshot: Uint8Array, options: { state?: StateChoice } = {}): void {
    checkKeys("The second argument of addSnapshot", options, ["state"]);
    this.#roster.join(carried(decode(snapshot), this.#roster.loaded.manifest, options.state));
  }

  remove(ids: Iterable<AgentId>): void {
    this.#roster.remove(ids);
  }

  /** All that `Policy.restore` or another group needs for every agent, or `ids` alone, to go on. */
  snapshot(ids?: Iterable<AgentId>): Uint8Array {
    return this.#roster.snapshot(ids);
  }
}

function decisionOf(roster: Roster, members: readonly Live[], results: Results): GroupDecision {
  return {
    action: pack(roster.loaded.actionLayout, results.actions),
    logProb: hasLogProb(roster.loaded.manifest) ? results.logProb : results.logProb.fill(NaN),
    extras: roster.extrasIn(results),
    policyId: roster.loaded.manifest.id,
    seed: members.map(({ seed }) => seed),
    id: members.map(({ id }) => id),
    t: members.map(({ t }) => t - 1),
  };
}
