/** One decision for some agents: their inputs to the graph, and its results back to them. */

import { Tensor } from "onnxruntime-web";
import type { InputError } from "./errors.js";
import type { Graph } from "./graph.js";
import * as inputs from "./inputs.js";
import { SAMPLING_KEYS, sizeOf } from "./manifest.js";
import { fillNoise, type Word } from "./noise.js";
import type { Member } from "./snapshot.js";
import { pack, unpack } from "./structure.js";
import type { Flat, GroupDecision } from "./types.js";

export interface Live extends Member {
  key: Word;
}

export interface Call {
  mask?: unknown;
  reset?: unknown;
  temperature?: unknown;
  epsilon?: unknown;
}

const names = new Map<string, Map<string, string>>();

/** Remembered, since a string that is built anew must be hashed anew each time that it is used as a key. */
function nameOf(prefix: string, tensor: string): string {
  const known = names.get(prefix) ?? new Map<string, string>();
  if (!known.has(tensor)) names.set(prefix, known.set(tensor, prefix + tensor));
  return known.get(tensor) as string;
}

/** Copies every input at once, so that the caller may reuse its arrays without waiting. */
export function feedsFor(graph: Graph, members: Live[], rows: inputs.Rows, obs: unknown, call: Call) {
  const { manifest } = graph;
  const feeds: Record<string, Tensor> = {};
  const feed = (name: string, values: Float32Array | Int32Array | Uint8Array) => {
    feeds[name] = new Tensor(values as Float32Array, [members.length, ...(graph.inputs.get(name) ?? [])]);
  };
  const leaves = unpack(graph.observationLayout, obs);
  for (const [index, entry] of manifest.observations.entries()) {
    feed(nameOf("obs__", entry.tensor), inputs.observation(entry, leaves[index], rows));
  }
  for (const [index, mask] of inputs.masks(graph.discrete, call.mask, rows).entries()) {
    feed(nameOf("mask__", graph.discrete[index].tensor), mask);
  }
  for (const name of SAMPLING_KEYS) {
    const [given, usual] = [call[name], manifest.defaults[name]];
    const values =
      given == null ? members.map((each) => each[name] ?? usual ?? 0) : inputs.setting(manifest, name, given, rows);
    if (usual !== undefined) feed(name, new Float32Array(values));
  }
  const resets = call.reset == null ? [] : inputs.resets(call.reset, rows);
  for (const [index, { tensor, shape }] of manifest.state.entries()) {
    const size = sizeOf(shape);
    const state = new Float32Array(members.length * size);
    for (let row = 0; row < members.length; row++) if (!resets[row]) state.set(members[row].state[index], row * size);
    feed(nameOf("state__", tensor), state);
  }
  if (manifest.noise) {
    const noise = new Float32Array(members.length * manifest.noise);
    for (let row = 0; row < members.length; row++) {
      fillNoise(members[row].key, members[row].t, manifest.noise, noise, row * manifest.noise);
    }
    feed("noise", noise);
  }
  return feeds;
}

/** Moves the members on, but only once the results are seen to be finite. */
export function accept(
  graph: Graph,
  members: Live[],
  rows: inputs.Rows,
  results: Record<string, Tensor>,
  extras: string[],
): GroupDecision {
  const { manifest } = graph;
  for (const name in results) {
    const values = results[name].data;
    if (values instanceof Float32Array && !inputs.allFinite(values)) throw unsound(results, rows);
  }
  const data = (name: string) => results[name].data as Flat;
  const t = members.map((member) => member.t++);
  for (const [index, { tensor }] of manifest.state.entries()) {
    const values = data(nameOf("next_state__", tensor));
    const size = values.length / members.length;
    for (const [row, member] of members.entries())
      member.state[index].set(values.subarray(row * size, (row + 1) * size));
  }
  const parts = manifest.actions.map(({ tensor, shape }) =>
    rows.lone && !shape.length ? data(nameOf("action__", tensor))[0] : data(nameOf("action__", tensor)),
  );
  return {
    action: pack(graph.actionLayout, parts),
    logProb: data("log_prob") as Float32Array,
    extras: Object.fromEntries(extras.map((name) => [name, data(name)])),
    policyId: manifest.id,
    seed: members.map(({ seed }) => seed),
    id: rows.ids,
    t,
  };
}

/** What the graph would give for no rows. Not every op takes an empty batch. */
export function noResults(graph: Graph, names: string[]): Record<string, Tensor> {
  const isDiscrete = (name: string) => graph.discrete.some(({ tensor }) => name === nameOf("action__", tensor));
  return Object.fromEntries(names.map((name) => [name, new Tensor(isDiscrete(name) ? "int32" : "float32", [])]));
}

function unsound(results: Record<string, Tensor>, rows: inputs.Rows): InputError {
  const bad = Object.values(results).flatMap(({ data }) =>
    Array.from(data as Float32Array, Number).flatMap((value, i) =>
      Number.isFinite(value) ? [] : Math.floor((i * rows.ids.length) / data.length),
    ),
  );
  const advice = "Check the observations' units and the temperature.";
  return inputs.rowError(bad, rows, (place) => `The policy computed NaN or infinity in ${place}. ${advice}`);
}
