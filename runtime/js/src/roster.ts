/** Agents by id, with their options. `Agent` and `Group` are two faces of this. */

import type { Engine, Live, Loaded, Results } from "./engine.js";
import { brief, InputError } from "./errors.js";
import { checkSetting, type Rows } from "./inputs.js";
import { SAMPLING_KEYS, type Sampling } from "./manifest.js";
import { type AgentId, agentKey, checkedCounter, checkedId } from "./noise.js";
import { encode, type Member, type RequestedOptions, zeroState } from "./snapshot.js";
import { accept, type Call, stepFor } from "./step.js";
import type { Flat } from "./types.js";

const MOST_DEPARTED = 65_536;

export type Present<D> = (roster: Roster, members: readonly Live[], results: Results) => D;

export class Roster {
  readonly members = new Map<AgentId, Live>();
  readonly departed = new Map<AgentId, number>();
  /** No id that `departed` has forgotten had come further. */
  firstT = 0;
  #everyone: readonly Live[] | undefined;
  #acting = false;

  constructor(
    readonly loaded: Loaded,
    readonly kind: "agent" | "group",
    readonly seed: number,
    readonly wishes: RequestedOptions,
  ) {
    const offered = loaded.manifest.extras;
    const unknown = wishes.extras.find((name) => !offered.includes(name));
    if (unknown !== undefined) {
      const advice = loaded.manifest.wasm ? "Compile it with --extras" : `Choose from: ${offered.join(", ")}`;
      throw new InputError(`The policy has no extra named ${brief(unknown)}. ${advice}.`);
    }
    this.#checkSampling(wishes);
  }

  /** Steps the agents with these ids, or all of them. `present` makes the caller's decision from the results. */
  async act<D>(obs: unknown, call: Call, ids: unknown, present: Present<D>): Promise<D> {
    const [engine, members] = [this.#engine(), this.find(ids)];
    const rows = this.#rowsOf(members);
    const step = stepFor(this.loaded, members, rows, obs, call);
    let results: Results;
    this.#acting = true;
    try {
      results = await engine.run(step, this.wishes.extras);
    } catch (error) {
      throw failed(error, rows);
    } finally {
      this.#acting = false;
    }
    accept(members, rows, results);
    return present(this, members, results);
  }

  actSync<D>(obs: unknown, call: Call, ids: unknown, present: Present<D>): D {
    const engine = this.#engine();
    if (!engine.runSync) {
      throw new InputError("actSync needs a policy from `rlserve compile --target wasm`. Await act() for ONNX.");
    }
    const members = this.find(ids);
    const rows = this.#rowsOf(members);
    const step = stepFor(this.loaded, members, rows, obs, call);
    let results: Results;
    try {
      results = engine.runSync(step, this.wishes.extras);
    } catch (error) {
      throw failed(error, rows);
    }
    accept(members, rows, results);
    return present(this, members, results);
  }

  extrasIn({ extras }: Results): Record<string, Flat> {
    return extras.length ? Object.fromEntries(this.wishes.extras.map((name, index) => [name, extras[index]])) : {};
  }

  reset(ids?: unknown): void {
    for (const member of this.find(ids)) for (const values of member.state) values.fill(0);
  }

  /** New agents, each at the start of an episode. Without `t`, an id that was removed goes on with fresh noise. */
  create(ids: unknown, t: unknown): void {
    const { temperature, epsilon } = this.wishes;
    const [shared, given] = [{ seed: this.seed, temperature, epsilon }, t === undefined ? t : checkedCounter("t", t)];
    const start = (id: AgentId) => given ?? this.departed.get(id) ?? this.firstT;
    this.join(listed(ids).map((id) => ({ id, ...shared, t: start(id), state: zeroState(this.loaded.manifest) })));
  }

  remove(ids: unknown): void {
    for (const { id, t } of this.find(listed(ids))) {
      this.members.delete(id);
      this.#everyone = undefined;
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
    this.#everyone = undefined;
  }

  snapshot(ids?: unknown): Uint8Array {
    const { id: policyId, state } = this.loaded.manifest;
    const shapes = state.map(({ tensor, shape }): [string, number[]] => [tensor, shape]);
    const { kind, seed, wishes } = this;
    const departed = { ids: [...this.departed.keys()], t: [...this.departed.values()], first_t: this.firstT };
    const kept = ids == null && this.departed.size ? departed : undefined;
    return encode({ kind, policyId, seed, wishes, shapes, members: this.find(ids), departed: kept });
  }

  /** The agents with these ids, or all of them. */
  find(ids?: unknown): readonly Live[] {
    this.#checkIdle();
    if (ids == null) {
      this.#everyone ??= [...this.members.values()];
      return this.#everyone;
    }
    const wanted = listed(ids);
    const unknown = wanted.filter((id) => !this.members.has(id));
    if (unknown.length) throw new InputError(`The group lacks the ids ${brief(unknown)}. Add them first.`, unknown);
    return wanted.map((id) => this.members.get(id) as Live);
  }

  #engine(): Engine {
    if (!this.loaded.engine) throw new InputError("The policy has been released. Load it again.");
    return this.loaded.engine;
  }

  #rowsOf(members: readonly Live[]): Rows {
    return { ids: members.map(({ id }) => id), lone: this.kind === "agent" };
  }

  #checkIdle(): void {
    if (this.#acting) throw new InputError(`The ${this.kind} is in the middle of a step. Await act() first.`);
  }

  #checkSampling(sampling: Sampling): void {
    for (const name of SAMPLING_KEYS)
      if (sampling[name] !== undefined) checkSetting(this.loaded.manifest, name, sampling[name]);
  }
}

function failed(error: unknown, rows: Rows): InputError {
  return new InputError(`The policy's graph failed on these observations: ${error}`, rows.ids);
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
