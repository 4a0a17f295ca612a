/** One decision for some agents: their checked inputs to the engine, and its results back to them. */

import type { Live, Loaded, Results, Step } from "./engine.js";
import type { InputError } from "./errors.js";
import * as inputs from "./inputs.js";
import type { Manifest, SAMPLING_KEYS } from "./manifest.js";
import { unpack } from "./structure.js";
import type { Flat } from "./types.js";

export interface Call {
  mask?: unknown;
  reset?: unknown;
  temperature?: unknown;
  epsilon?: unknown;
}

/** Copies every input at once, so that the caller may reuse its arrays without waiting. */
export function stepFor(loaded: Loaded, members: readonly Live[], rows: inputs.Rows, obs: unknown, call: Call): Step {
  const { manifest } = loaded;
  const leaves = unpack(loaded.observationLayout, obs);
  return {
    members,
    observations: manifest.observations.map((entry, index) => inputs.observation(entry, leaves[index], rows)),
    masks: inputs.masks(loaded.discrete, call.mask, rows),
    temperature: settings(manifest, "temperature", call.temperature, members, rows),
    epsilon: settings(manifest, "epsilon", call.epsilon, members, rows),
    resets: call.reset == null ? undefined : inputs.resets(call.reset, rows),
  };
}

/** Moves the members on, but only once the results are seen to be finite. */
export function accept(members: readonly Live[], rows: inputs.Rows, results: Results): void {
  const { actions, extras, logProb, state } = results;
  if (!(actions.every(isSound) && extras.every(isSound) && isSound(logProb) && state.every(isSound))) {
    throw unsound([...actions, ...extras, logProb, ...state], rows);
  }
  for (let row = 0; row < members.length; row++) {
    const member = members[row];
    member.t++;
    for (let i = 0; i < state.length; i++) {
      const size = member.state[i].length;
      member.state[i].set(members.length > 1 ? state[i].subarray(row * size, (row + 1) * size) : state[i]);
    }
  }
}

function settings(
  manifest: Manifest,
  name: (typeof SAMPLING_KEYS)[number],
  given: unknown,
  members: readonly Live[],
  rows: inputs.Rows,
): number[] {
  if (given != null) return inputs.setting(manifest, name, given, rows);
  const { temperature = 0, epsilon = 0 } = manifest.defaults;
  return members.map((each) => (name === "epsilon" ? (each.epsilon ?? epsilon) : (each.temperature ?? temperature)));
}

function isSound(values: Flat): boolean {
  return !(values instanceof Float32Array) || inputs.allFinite(values);
}

function unsound(results: Flat[], rows: inputs.Rows): InputError {
  const bad = results.flatMap((values) =>
    Array.from(values, Number).flatMap((value, i) =>
      Number.isFinite(value) ? [] : Math.floor((i * rows.ids.length) / values.length),
    ),
  );
  const advice = "Check the observations' units and the temperature.";
  return inputs.rowError(bad, rows, (place) => `The policy computed NaN or infinity in ${place}. ${advice}`);
}
