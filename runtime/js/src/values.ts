/** How a contract's values compare with a manifest's. */

import { isRecord } from "./errors.js";
import type { BreakingRule } from "./rules.js";

export type Finding = [rule: BreakingRule, place: string, expected?: unknown, actual?: unknown];

/** One value stands for a list of it. */
export function listOf<T>(value: T | T[] | undefined): T[] | undefined {
  return value == null ? undefined : Array.isArray(value) ? value : [value];
}

export function differ(expected: unknown, actual: unknown): boolean {
  return expected != null && JSON.stringify(expected) !== JSON.stringify(actual);
}

/** Equal but for a trip through float32, or for being typed with six digits. */
export function isClose(one: number, other: number): boolean {
  return Number.isFinite(one - other) && Math.abs(one - other) <= 1e-5 * Math.max(Math.abs(one), Math.abs(other));
}

/** For any key's value. A list of one number stands for any count of it, unless it is `exact`. */
export function sameValue(one: unknown, other: unknown, exact = false): boolean {
  if (isRecord(one) && isRecord(other)) {
    return Object.keys({ ...one, ...other }).every((key) => sameValue(one[key], other[key], exact));
  }
  if (Array.isArray(other) && (!exact || Array.isArray(one))) {
    const list = Array.isArray(one) ? one : [one];
    const spreads = !exact && typeof list[0] === "number" && (list.length === 1 || other.length === 1);
    const longer = list.length > other.length ? list : other;
    if (!spreads && list.length !== other.length) return false;
    return longer.every((_, i) => sameValue(list[i % list.length], other[i % other.length], exact));
  }
  return one === other || (!exact && typeof one === "number" && typeof other === "number" && isClose(one, other));
}

/** Pairs entries by name. Of those left over, the next of the same shape is the same entry. -1 is none. */
export function matchEntries(expected: Named[], actual: Named[]): number[] {
  const matches = expected.map(({ name }) => actual.findIndex((entry) => entry.name === name));
  for (const [index, { name, shape }] of expected.entries()) {
    const fits = (entry: Named, at: number) => !matches.includes(at) && (name == null || !differ(shape, entry.shape));
    if (matches[index] < 0) matches[index] = actual.findIndex(fits);
  }
  return matches;
}

interface Named {
  name?: string;
  shape?: number[];
}
