/** A contract's waivers, held to the same rule ids as in Python. */

import { brief, InputError, isRecord } from "./errors.js";

/** With the rules that only `rlserve check` applies, since one contract serves both. */
const WAIVABLE = `
  CHECKPOINT_NOT_RESUMABLE CHECKPOINT_VERSION_DIFFERS OBSERVATION_ADDED OBSERVATION_REMOVED OBSERVATION_RENAMED
  OBSERVATIONS_REORDERED ACTION_ADDED ACTION_REMOVED ACTION_RENAMED ACTIONS_REORDERED PATH_CHANGED TENSOR_RENAMED
  KIND_CHANGED SHAPE_CHANGED DTYPE_CHANGED SIZES_CHANGED START_CHANGED OBSERVATION_CHOICES_ADDED ACTION_BOUNDS_WIDENED
  ACTION_BOUNDS_NARROWED OBSERVATION_BOUNDS_NARROWED OBSERVATION_BOUNDS_WIDENED LABELS_REORDERED LABELS_CHANGED
  UNITS_CHANGED KEY_MISSING KEY_ADDED MASK_REQUIRED MASK_OPTIONAL DISTRIBUTION_CHANGED CONTROL_PERIOD_CHANGED
  EXTRA_REMOVED EXTRA_SHAPE_CHANGED EXTRA_ADDED KNOB_REMOVED DEFAULT_CHANGED STATE_ADDED STATE_NOT_ACCEPTED
  STATE_CHANGED STATE_FITS FORMAT_NOT_ACCEPTED TRAINER_NOT_ACCEPTED TRAINER_VERSION_OUT_OF_RANGE TRAINER_CHANGED
  TRAINER_VERSION_NEWER TRAINER_VERSION_OLDER RETURN_DROPPED AGREEMENT_LOW KL_HIGH DISTANCE_HIGH EPISODES_CUT_OFF
  DRIFT_NOT_MEASURED WAIVER_UNUSED POLICY_UNTRAINED PROCESSING_CHANGED PROCESSING_DIFFERS PROCESSING_NOT_ACCEPTED
  GAINS_CHANGED TERMS_CHANGED WRAPPERS_CHANGED METADATA_CHANGED NAME_NOT_RECORDED
`
  .trim()
  .split(/\s+/);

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
