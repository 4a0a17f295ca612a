/** Compares what a contract states of the processing around a network with what the manifest records. */

import { brief } from "./errors.js";
import type { Entry, Manifest, Network } from "./manifest.js";
import { ACTION_PROCESSING, DEFAULT_HISTORY, NEUTRAL, OBSERVATION_PROCESSING, TENSOR_NAMES } from "./rules.js";
import { type Finding, listOf, matchEntries, sameValue } from "./values.js";

type Table = Record<string, unknown>;
type Difference = [place: string, stated: unknown, actual: unknown];

/** The keys of a contract that only the manifest's `network` can answer. */
export interface Wiring {
  history?: Record<string, string>;
  state?: object[];
  constants?: Record<string, number>;
  noise?: string[];
  extra_sources?: Record<string, string>;
}

const ENTRY_KEYS = ["shape", "signal", "sizes", "start", "low", "high", "labels", "units"];
const FED_BACK_KEYS = [...OBSERVATION_PROCESSING, ...ENTRY_KEYS];

/** Whether the policy fills this observation in itself. */
export function isInternal({ feedback, from, value }: Partial<Entry>): boolean {
  return Boolean(feedback || from || listOf(value)?.length);
}

export function* processingFindings(
  wiring: Wiring,
  observations: Partial<Entry>[],
  actions: Partial<Entry>[],
  manifest: Manifest,
): Generator<Finding> {
  for (const [place, stated, actual] of statedKeys(wiring, observations, actions, manifest)) {
    if (!manifest.network && !TENSOR_NAMES.test(place)) yield ["KEY_MISSING", place, stated];
    else if (manifest.network && !sameValue(stated, actual)) yield ["PROCESSING_NOT_ACCEPTED", place, stated, actual];
  }
}

function* statedKeys(
  wiring: Wiring,
  observations: Partial<Entry>[],
  actions: Partial<Entry>[],
  manifest: Manifest,
): Generator<Difference> {
  const network: Partial<Network> = manifest.network ?? {};
  const fedBack = observations.filter(isInternal);
  const names = new Map<object, string>();
  for (const [role, stated, actual, keys] of [
    ["observations", observations.filter((each) => !isInternal(each)), manifest.observations, OBSERVATION_PROCESSING],
    ["network.feedback", fedBack, network.feedback ?? [], FED_BACK_KEYS],
    ["actions", actions, manifest.actions, ACTION_PROCESSING],
  ] as const) {
    for (const [index, at] of matchEntries(stated, actual).entries()) {
      const [each, entry] = [stated[index] as Table, actual[at]];
      if (!entry && stated === fedBack) yield [role, each.name ?? each.feedback, undefined];
      if (!entry) continue;
      names.set(each, entry.name);
      const recorded: Table = { ...NEUTRAL, ...(role === "actions" && { stddev: undefined }), ...entry };
      for (const key of keys)
        if (each[key] != null) yield [`${role}[${brief(entry.name)}].${key}`, each[key], recorded[key]];
    }
  }
  if (fedBack.length && names.size === observations.length + actions.length) {
    const order = observations.map((each) => names.get(each));
    yield ["network.inputs", order, network.inputs?.filter((name) => order.includes(name))];
  }
  yield* items("history", wiring.history, network.history ?? DEFAULT_HISTORY);
  for (const state of (listOf(wiring.state) ?? []) as Table[]) {
    const recorded = network.state?.find(({ name }) => name === state.name);
    yield* items(`state[${brief(state.name)}]`, state, { initial: [0], ...recorded });
  }
  yield* items("constants", wiring.constants, network.constants);
  yield* items("extra_sources", wiring.extra_sources, network.extra_sources);
  const noise = listOf(wiring.noise);
  if (noise?.length) yield ["noise", noise, noise.filter((name) => network.noise?.includes(name))];
}

function items(place: string, stated: Table = {}, actual: Table = {}): Difference[] {
  return Object.entries(stated ?? {}).map(([key, value]) => [`${place}.${key}`, value, actual[key]]);
}
