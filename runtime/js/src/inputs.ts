/** Checks what a caller passes, and copies it into flat arrays for the graph. */

import { brief, InputError, isRecord } from "./errors.js";
import {
  type Action,
  choicesOf,
  type Entry,
  inputType,
  type Manifest,
  SAMPLING_LIMITS,
  sizeOf,
  takesInfinity,
} from "./manifest.js";
import type { AgentId } from "./noise.js";

const LARGEST = 3.4028234663852886e38; // Of float32.

/** The acting agents. A single agent's arrays have no row axis. */
export interface Rows {
  ids: AgentId[];
  lone: boolean;
}

export function observation(entry: Entry, value: unknown, rows: Rows): Float32Array | Int32Array | Uint8Array {
  const what = () => `Observation ${brief(entry.name)}`;
  const [values, size, type] = [flatten(what, value, entry.shape, rows), sizeOf(entry.shape), inputType(entry)];
  const refuse = (bad: (value: number, element: number) => boolean, expected: string) =>
    refuseAny(what, values, size, rows, bad, expected, entry.labels?.length === size ? entry.labels : undefined);
  const { sizes, start } = entry;
  if (sizes && start) {
    const isBad = (x: number, i: number) => !(Number.isInteger(x) && x >= start[i] && x < start[i] + sizes[i]);
    for (let i = 0; i < values.length; i++) {
      if (!isBad(values[i], i % size)) continue;
      refuse(isBad, `a whole number from ${brief(start)} to ${brief(sizes.map((n, i) => start[i] + n - 1))}`);
    }
    return new Int32Array(values);
  }
  if (type === "uint8") {
    if (values instanceof Uint8Array || values instanceof Uint8ClampedArray) return new Uint8Array(values);
    refuse((x) => (x & 255) !== x, "a whole number from 0 to 255, not scaled");
    return new Uint8Array(values);
  }
  const floats = new Float32Array(values);
  if (allFinite(floats)) return floats;
  const isClipped = takesInfinity(entry);
  refuse((x) => (isClipped ? Number.isNaN(x) : !Number.isFinite(Math.fround(x))), "a finite float32");
  return floats.map((x) => Math.max(-LARGEST, Math.min(x, LARGEST)));
}

/** The mask of each discrete action, or undefined where none is given. */
export function masks(discrete: readonly Action[], given: unknown, rows: Rows): (Float32Array | undefined)[] {
  if (isRecord(given)) {
    const unknown = Object.keys(given).find((name) => !discrete.some((action) => action.name === name));
    if (unknown !== undefined) throw new InputError(`The mask names ${brief(unknown)}, not a discrete action.`);
  } else if (given != null && discrete.length !== 1) {
    throw new InputError(
      discrete.length
        ? "The policy has several discrete actions. Pass the mask as an object by action name."
        : "A mask was given, but the policy has no discrete action. Leave it out.",
    );
  }
  const own = (name: string) => (!isRecord(given) ? given : Object.hasOwn(given, name) ? given[name] : undefined);
  return discrete.map((action) => mask(action, own(action.name), rows));
}

/** One flag for each row, from one for all or one for each. */
export function resets(value: unknown, rows: Rows): ArrayLike<number> {
  const flags = flatten(() => "reset", typeof value === "object" ? value : rows.ids.map(() => value), [], rows);
  refuseAny(() => "reset", flags, 1, rows, isNoFlag, "true or false");
  return flags;
}

/** A temperature or epsilon for each row, from one number or, in a group, one for each. */
export function setting(manifest: Manifest, name: keyof typeof SAMPLING_LIMITS, value: unknown, rows: Rows): number[] {
  const values = typeof value === "object" && !rows.lone ? flatten(() => name, value, [], rows) : undefined;
  const byRow = values ? Array.from(values) : rows.ids.map(() => value as number);
  for (const each of values ? byRow : [value]) checkSetting(manifest, name, each);
  return byRow;
}

export function checkSetting(manifest: Manifest, name: keyof typeof SAMPLING_LIMITS, value: unknown): void {
  if (typeof value !== "number" || !(value >= 0 && value <= SAMPLING_LIMITS[name])) {
    const expected = name === "epsilon" ? "from 0 to 1" : "finite and at least 0";
    throw new InputError(`${name} is ${brief(value)}, but must be a number, ${expected}.`);
  }
  if (value && manifest.defaults[name] === undefined) {
    const lacks = name === "epsilon" ? "discrete action to sample" : "distribution to sample from";
    throw new InputError(`${name} has no effect on this policy, which has no ${lacks}. Leave it out.`);
  }
}

export function allFinite(values: Float32Array): boolean {
  let zero = 0;
  for (let i = 0; i < values.length; i++) zero += values[i] * 0;
  return zero === 0;
}

/** An error that names the first of these rows, and carries the ids of all. */
export function rowError(bad: number[], { ids }: Rows, message: (place: string) => string): InputError {
  const rows = [...new Set(bad)].sort((a, b) => a - b);
  const place = `row ${rows[0]} (agent ${brief(ids[rows[0]])})${rows.length > 1 ? ` and ${rows.length - 1} more` : ""}`;
  return new InputError(
    message(place),
    rows.map((row) => ids[row]),
  );
}

function mask(action: Action, value: unknown, rows: Rows): Float32Array | undefined {
  if (value == null && !action.masked) return;
  const [choices, what] = [choicesOf(action), () => `The mask of action ${brief(action.name)}`];
  if (value == null) {
    throw new InputError(
      `Action ${brief(action.name)} was trained with masks, but no mask was given. ` +
        `Pass a mask with ${choices} values, true where the action is allowed.`,
    );
  }
  const flags = flatten(what, value, [choices], rows);
  refuseAny(what, flags, choices, rows, isNoFlag, "1 (allowed) or 0 (forbidden)");
  const closed: number[] = [];
  for (let row = 0, at = 0; row < rows.ids.length; row++) {
    for (const size of action.sizes ?? []) {
      let open = 0;
      for (const end = at + size; at < end; at++) open += flags[at];
      if (!open) closed.push(row);
    }
  }
  const advice = "Allow at least one choice in each branch, or leave finished agents out of the call.";
  if (closed.length) throw rowError(closed, rows, (place) => `${what()} allows nothing in ${place}. ${advice}`);
  return new Float32Array(flags);
}

function isNoFlag(value: number): boolean {
  return value !== 0 && value !== 1;
}

function flatten(what: () => string, value: unknown, rowShape: number[], rows: Rows): ArrayLike<number> {
  const shape = rows.lone ? rowShape : [rows.ids.length, ...rowShape];
  const size = sizeOf(shape);
  const isWide = value instanceof BigInt64Array || value instanceof BigUint64Array;
  if (ArrayBuffer.isView(value) && !isWide && (value as Float32Array).length === size) return value as Float32Array;
  const values: number[] = [];
  const walk = (part: unknown, depth: number, left: number): void => {
    const kind = typeof part;
    if (kind === "number" || kind === "boolean" || kind === "bigint") {
      if (depth === shape.length) return void values.push(Number(part));
    } else if (depth < shape.length && (Array.isArray(part) || ArrayBuffer.isView(part))) {
      const items = part as ArrayLike<unknown>;
      const isFlat = items.length === left && typeof items[0] !== "object";
      if (isFlat || items.length === shape[depth]) {
        for (let i = 0; i < items.length; i++) walk(items[i], isFlat ? shape.length : depth + 1, left / shape[depth]);
        return;
      }
    }
    const hint = rows.lone ? "" : ": one row for each acting agent";
    throw new InputError(`${what()} is ${brief(value)}, but must be numbers of shape ${brief(shape)}${hint}.`);
  };
  walk(value, 0, size);
  return values;
}

function refuseAny(
  what: () => string,
  values: ArrayLike<number>,
  size: number,
  rows: Rows,
  isBad: (value: number, element: number) => boolean,
  expected: string,
  labels?: string[],
): void {
  const bad: number[] = [];
  for (let i = 0; i < values.length; i++) if (isBad(values[i], i % size)) bad.push(i);
  if (!bad.length) return;
  const element = size > 1 ? ` at element ${bad[0] % size}${labels ? ` (${brief(labels[bad[0] % size])})` : ""}` : "";
  const message = (place: string) => `${what()} is ${values[bad[0]]}${element} in ${place}. It must be ${expected}.`;
  throw rowError(
    bad.map((i) => Math.floor(i / size)),
    rows,
    message,
  );
}
