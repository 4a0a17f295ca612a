/** A contract's waivers, held to the same rule ids as in Python. */

import { brief, InputError, isRecord } from "./errors.js";
import { WAIVABLE } from "./rules.js";

/** The ids of the waived rules. */
export function waivedRules(waivers: unknown): string[] {
  if (!isRecord(waivers)) throw new InputError(`waivers is ${brief(waivers)}, but must hold reasons by rule id.`);
  return Object.entries(waivers).map(([given, reason]) => {
    const rule = given.trim().toUpperCase().replaceAll("-", "_");
    if (!WAIVABLE.includes(rule)) {
      throw new InputError(`There is no rule ${brief(given)} to waive. \`rlserve check --against\` prints the ids.`);
    }
    if (typeof reason !== "string" || !reason.trim()) {
      throw new InputError(`The waiver of ${rule} has no reason. Say why this change is safe.`);
    }
    return rule;
  });
}
