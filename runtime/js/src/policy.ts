import { Agent } from "./agent.js";
import type { Engine, Loaded } from "./engine.js";
import { brief, checkKeys, InputError } from "./errors.js";
import { Group } from "./group.js";
import type { Manifest } from "./manifest.js";
import { type AgentId, checkedCounter, freshSeed } from "./noise.js";
import { Roster } from "./roster.js";
import { carried, decode } from "./snapshot.js";
import { layoutOf } from "./structure.js";
import type { Options, StateChoice } from "./types.js";

const OPTION_KEYS = ["seed", "t", "deterministic", "temperature", "epsilon", "extras"];

/** Made by `load`. Any number of agents and groups may share it. */
export class Policy {
  readonly #loaded: Loaded;

  constructor(manifest: Manifest, engine: Engine) {
    this.#loaded = {
      engine,
      manifest,
      discrete: manifest.actions.filter((action) => action.sizes),
      observationLayout: layoutOf(manifest.observations),
      actionLayout: layoutOf(manifest.actions),
    };
  }

  /** A copy of the file's manifest. */
  get manifest(): Manifest {
    return structuredClone(this.#loaded.manifest);
  }

  /**
   * An agent at the start of an episode. It samples as the manifest's `defaults` say, unless told.
   * The same seed, id and `t` give the same noise, so keep an agent for as long as it lives.
   */
  agent<A = unknown>(options: Options & { id?: AgentId } = {}): Agent<A> {
    checkKeys("The argument of agent", options, [...OPTION_KEYS, "id"]);
    return new Agent(this.#roster("agent", [options.id ?? 0], options));
  }

  /** Agents that act in one batch. `ids` is their ids, or a count for the ids 0, 1, and so on. */
  group<A = unknown>(ids: number | Iterable<AgentId>, options: Options = {}): Group<A> {
    checkKeys("The second argument of group", options, OPTION_KEYS);
    const listed = typeof ids === "number" ? Array(checkedCounter("The number of agents", ids)).keys() : ids;
    return new Group(this.#roster("group", listed, options));
  }

  /** The agent or group that made this snapshot. `state` is needed when another policy made it in mid-episode. */
  restore<T extends Agent | Group = Agent>(snapshot: Uint8Array, options: { state?: StateChoice } = {}): T {
    checkKeys("The second argument of restore", options, ["state"]);
    const saved = decode(snapshot);
    const roster = new Roster(this.#loaded, saved.kind, saved.seed, saved.wishes);
    roster.join(carried(saved, this.#loaded.manifest, options.state));
    for (const [index, id] of saved.departed?.ids.entries() ?? [])
      roster.departed.set(id, saved.departed?.t[index] ?? 0);
    roster.firstT = saved.departed?.first_t ?? 0;
    return (saved.kind === "agent" ? new Agent(roster) : new Group(roster)) as T;
  }

  /** Frees the weights. Garbage collection cannot reach those of an `.onnx` file. Its agents can no longer act. */
  async release(): Promise<void> {
    const { engine } = this.#loaded;
    this.#loaded.engine = undefined;
    await engine?.release();
  }

  #roster(kind: Roster["kind"], ids: unknown, options: Options): Roster {
    const { seed = freshSeed(), t = 0, deterministic = false, temperature, epsilon, extras = [] } = options;
    if (typeof deterministic !== "boolean" || (deterministic && (temperature || epsilon))) {
      throw new InputError("deterministic is true or false, and means temperature 0 and epsilon 0. Pass it or them.");
    }
    if (!Array.isArray(extras)) throw new InputError(`extras is ${brief(extras)}, but must be a list of names.`);
    const sampling = deterministic ? { temperature: 0, epsilon: 0 } : { temperature, epsilon };
    const roster = new Roster(this.#loaded, kind, checkedCounter("seed", seed), { ...sampling, extras: [...extras] });
    roster.create(ids, t);
    return roster;
  }
}
