/** Moves between flat lists of entries and the objects and lists that an environment uses. */

import { brief, InputError, isRecord } from "./errors.js";
import type { Entry } from "./manifest.js";

/** The environment's structure, with an entry's position in the manifest at each leaf. */
export type Layout = number | Layout[] | Map<string, Layout>;

export function layoutOf(entries: readonly Entry[], positions = entries.map((_, i) => i), depth = 0): Layout {
  const keyOf = (position: number) => entries[position].path[depth];
  const keys = [...new Set(positions.map(keyOf))];
  if (keys[0] === undefined) return positions[0];
  const child = (key: string | number) =>
    layoutOf(
      entries,
      positions.filter((position) => keyOf(position) === key),
      depth + 1,
    );
  return typeof keys[0] === "number"
    ? keys.map((_, index) => child(index))
    : new Map(keys.map((key) => [key as string, child(key)]));
}

export function pack(layout: Layout, leaves: readonly unknown[]): unknown {
  if (typeof layout === "number") return leaves[layout];
  if (Array.isArray(layout)) return layout.map((child) => pack(child, leaves));
  const pairs = [];
  for (const [key, child] of layout) pairs.push([key, pack(child, leaves)]);
  return Object.fromEntries(pairs);
}

/** Each entry's value. Keys must match exactly. */
export function unpack(layout: Layout, value: unknown, place = "obs", leaves: unknown[] = []): unknown[] {
  if (typeof layout === "number") {
    leaves[layout] = value;
  } else if (Array.isArray(layout)) {
    if (!Array.isArray(value) || value.length !== layout.length) {
      throw new InputError(`${place} is ${brief(value)}, but must be a list of ${layout.length} parts.`);
    }
    for (const [index, child] of layout.entries()) unpack(child, value[index], `${place}[${index}]`, leaves);
  } else {
    const given = isRecord(value) ? Object.keys(value) : [];
    if (!isRecord(value) || given.length !== layout.size || !given.every((key) => layout.has(key))) {
      const keys = JSON.stringify([...layout.keys()]);
      throw new InputError(`${place} has the keys ${JSON.stringify(given)}. Pass an object with exactly ${keys}.`);
    }
    for (const [key, child] of layout) unpack(child, value[key], `${place}.${key}`, leaves);
  }
  return leaves;
}
