/** Agents by id, with their options. `Agent` and `Group` are two faces of this. */

import { brief, InputError } from "./errors.js";
import { type Graph, serialised } from "./graph.js";
import { checkSetting } from "./inputs.js";
import { SAMPLING_KEYS, type Sampling } from "./manifest.js";
import { type AgentId, agentKey, checkedCounter, checkedId } from "./noise.js";
import { encode, type Member, type RequestedOptions, zeroState } from "./snapshot.js";
import { accept, type Call, feedsFor, type Live, noResults } from "./step.js";
import type { GroupDecision } from "./types.js";

const MOST_DEPARTED = 65_536;

export class Roster {
  readonly members = new Map<AgentId, Live>();
  readonly departed = new Map<AgentId, number>();
  /** No id that `departed` has forgotten had come further. */
  firstT = 0;
  readonly #fetches: string[];
  #acting = false;

  constructor(
    readonly graph: Graph,
    readonly kind: "agent" | "group",
    readonly seed: number,
    readonly wishes: RequestedOptions,
  ) {
    const offered = graph.manifest.extras;
    const unknown = wishes.extras.find((name) => !offered.includes(name));
    if (unknown !== undefined) {
      throw new InputError(`The policy has no extra named ${brief(unknown)}. Choose from: ${offered.join(", ")}.`);
    }
    this.#checkSampling(wishes);
    this.#fetches = [...new Set([...graph.outputs, ...wishes.extras])];
  }

  async act(obs: unknown, call: Call, ids?: unknown): Promise<GroupDecision> {
    if (this.graph.released) throw new InputError("The policy has been released. Load it again.");
    const members = this.find(ids);
    const rows = { ids: members.map(({ id }) => id), lone: this.kind === "agent" };
    const feeds = feedsFor(this.graph, members, rows, obs, call);
    let results: typeof feeds;
    this.#acting = true;
    try {
      results = members.length
        ? await serialised(() => this.graph.session.run(feeds, this.#fetches))
        : noResults(this.graph, this.#fetches);
    } catch (error) {
      throw new InputError(`The policy's graph failed on these observations: ${error}`, rows.ids);
    } finally {
      this.#acting = false;
    }
    return accept(this.graph, members, rows, results, this.wishes.extras);
  }

  reset(ids?: unknown): void {
    for (const member of this.find(ids)) for (const values of member.state) values.fill(0);
  }

  /** New agents, each at the start of an episode. Without `t`, an id that was removed goes on with fresh noise. */
  create(ids: unknown, t: unknown): void {
    const { temperature, epsilon } = this.wishes;
    const [shared, given] = [{ seed: this.seed, temperature, epsilon }, t === undefined ? t : checkedCounter("t", t)];
    const start = (id: AgentId) => given ?? this.departed.get(id) ?? this.firstT;
    this.join(listed(ids).map((id) => ({ id, ...shared, t: start(id), state: zeroState(this.graph.manifest) })));
  }

  remove(ids: unknown): void {
    for (const { id, t } of this.find(listed(ids))) {
      this.members.delete(id);
      const furthest = Math.max(t, this.departed.get(id) ?? 0);
      this.departed.delete(id);
      if (furthest) this.departed.set(id, furthest);
    }
    for (const [id, t] of this.departed) {
      if (this.departed.size <= MOST_DEPARTED) break;
      this.departed.delete(id);
      this.firstT = Math.max(this.firstT, t);
    }
  }

  join(members: Member[]): void {
    this.#checkIdle();
    const present = members.map(({ id }) => id).filter((id) => this.members.has(id));
    if (present.length) {
      throw new InputError(`The group already has the ids ${brief(present)}. Remove them first.`, present);
    }
    for (const member of members) this.#checkSampling(member);
    for (const member of members) this.members.set(member.id, { ...member, key: agentKey(member.seed, member.id) });
  }

  snapshot(ids?: unknown): Uint8Array {
    const { id: policyId, state } = this.graph.manifest;
    const shapes = state.map(({ tensor, shape }): [string, number[]] => [tensor, shape]);
    const { kind, seed, wishes } = this;
    const departed = { ids: [...this.departed.keys()], t: [...this.departed.values()], first_t: this.firstT };
    const kept = ids == null && this.departed.size ? departed : undefined;
    return encode({ kind, policyId, seed, wishes, shapes, members: this.find(ids), departed: kept });
  }

  /** The agents with these ids, or all of them. */
  find(ids?: unknown): Live[] {
    this.#checkIdle();
    if (ids == null) return [...this.members.values()];
    const wanted = listed(ids);
    const unknown = wanted.filter((id) => !this.members.has(id));
    if (unknown.length) throw new InputError(`The group lacks the ids ${brief(unknown)}. Add them first.`, unknown);
    return wanted.map((id) => this.members.get(id) as Live);
  }

  #checkIdle(): void {
    if (this.#acting) throw new InputError(`The ${this.kind} is in the middle of a step. Await act() first.`);
  }

  #checkSampling(sampling: Sampling): void {
    for (const name of SAMPLING_KEYS)
      if (sampling[name] !== undefined) checkSetting(this.graph.manifest, name, sampling[name]);
  }
}

export function listed(ids: unknown): AgentId[] {
  if (typeof ids !== "object" || !ids || !(Symbol.iterator in ids)) {
    throw new InputError(`ids is ${brief(ids)}, but must be a list of ids, such as [${brief(ids)}].`);
  }
  const list = Array.from(ids as Iterable<unknown>, checkedId);
  const seen = new Set<AgentId>();
  const repeated = list.filter((id) => seen.has(id) || !seen.add(id));
  if (repeated.length) throw new InputError(`The ids ${brief(repeated)} are repeated. Name each agent once.`, repeated);
  return list;
}
