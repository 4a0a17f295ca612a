/** The breaking rules of `rlserve check --against`, under the same ids. Its warnings and notes are left to it. */

import { brief, checkKeys, IncompatibleModelError, InputError, isRecord } from "./errors.js";
import { type Action, type Manifest, SAMPLING_KEYS, type Sampling, sizeOf } from "./manifest.js";
import { isInternal, processingFindings, type Wiring } from "./processing.js";
import { type BreakingRule, KINDS, PER_ELEMENT } from "./rules.js";
import { differ, type Finding, isClose, listOf, matchEntries, sameValue } from "./values.js";
import { waivedRules } from "./waivers.js";

/** As `rlserve inspect --contract` writes it. A key that is left out is not checked. */
export interface Contract extends Wiring {
  observations?: object[];
  actions?: object[];
  extras?: string[];
  defaults?: Sampling;
  control_period?: number;
  recurrent?: boolean;
  formats?: number[];
  trainer?: string;
  trainer_version?: string;
  terms?: string[];
  wrappers?: string[];
  metadata?: Record<string, unknown>;
  /** A reason for each rule, by id, whose findings are accepted. */
  waivers?: Record<string, string>;
}

type Stated = Partial<Action>;

const LISTS = ["path", "shape", "sizes", "start", "low", "high", "labels", "units"] as const;

export function requireFit(name: string, contract: Contract, manifest: Manifest): void {
  checkKinds("The contract", contract, KINDS.contract);
  const { waivers, ...asked } = contract;
  if (
    !asked.wrappers &&
    !Object.values(asked).some((each) => (isRecord(each) ? Object.keys(each) : listOf(each))?.length)
  ) {
    throw new InputError("The contract asks for nothing. Write one with `rlserve inspect --contract`.");
  }
  const waived = waivedRules(waivers ?? {});
  const shown = (value: unknown) => (value === undefined ? "nothing" : brief(value));
  const broken = [...findings(contract, withMjlabFacts(manifest))]
    .filter(([rule]) => !waived.includes(rule))
    .map(([rule, place, expected, actual]) => `${rule} at ${place} (${shown(expected)} -> ${shown(actual)}).`);
  if (broken.length) {
    const advice = "`rlserve check --against` says what to do about each.";
    throw new IncompatibleModelError(`${name} does not fit the contract. ${broken.join(" ")} ${advice}`);
  }
}

function* findings(contract: Contract, manifest: Manifest): Generator<Finding> {
  const [observations, actions] = (["observations", "actions"] as const).map((role) => statedEntries(role, contract));
  const sent = observations.filter((each) => !isInternal(each));
  yield* compareEntries("observations", sent, manifest.observations as Action[]);
  yield* compareEntries("actions", actions, manifest.actions);
  checkKinds("The contract's history", contract.history ?? {}, KINDS.history);
  yield* processingFindings(contract, observations, actions, manifest);
  for (const key of ["terms", "wrappers"] as const) {
    const rule = manifest[key] ? changed(key) : "KEY_MISSING";
    if (differ(listOf(contract[key]), manifest[key] ?? [])) yield [rule, key, contract[key], manifest[key]];
  }
  for (const [key, value] of Object.entries(contract.metadata ?? {})) {
    const actual = manifest.metadata[key] ?? null;
    if (!sameValue(value, actual, true)) yield ["METADATA_CHANGED", `metadata.${key}`, value, actual];
  }
  const [period, actual] = [contract.control_period, manifest.control_period];
  if (period != null && !(actual && isClose(period, actual))) {
    yield [actual ? "CONTROL_PERIOD_CHANGED" : "KEY_MISSING", "control_period", period, actual];
  }
  for (const name of listOf(contract.extras) ?? []) {
    if (!manifest.extras.includes(name)) yield ["EXTRA_REMOVED", "extras", name];
  }
  checkKinds("The contract's defaults", contract.defaults ?? {}, KINDS.defaults);
  for (const setting of SAMPLING_KEYS) {
    const wanted = contract.defaults?.[setting];
    if (wanted != null && manifest.defaults[setting] === undefined)
      yield ["KNOB_REMOVED", `defaults.${setting}`, wanted];
  }
  if (contract.recurrent === false && manifest.state.length) yield ["STATE_NOT_ACCEPTED", "state", false, true];
  if (listOf(contract.formats)?.includes(manifest.model_format_version) === false) {
    yield ["FORMAT_NOT_ACCEPTED", "model_format_version", contract.formats, manifest.model_format_version];
  }
  if (differ(contract.trainer, manifest.source.trainer)) {
    yield ["TRAINER_NOT_ACCEPTED", "source.trainer", contract.trainer, manifest.source.trainer];
  } else if (contract.trainer_version && !isInRange(manifest.trainer_version, contract.trainer_version)) {
    yield ["TRAINER_VERSION_OUT_OF_RANGE", "trainer_version", contract.trainer_version, manifest.trainer_version];
  }
}

/** Release 0.1 kept an mjlab file's gains and terms in `metadata` alone. */
function withMjlabFacts(manifest: Manifest): Manifest {
  if (manifest.network || manifest.source.trainer !== "mjlab") return manifest;
  const { joint_stiffness: stiffness, joint_damping: damping, observation_names: terms } = manifest.metadata;
  return {
    ...manifest,
    terms,
    actions: manifest.actions.with(0, { ...manifest.actions[0], stiffness, damping } as Action),
  } as Manifest;
}

function statedEntries(role: "observations" | "actions", contract: Contract): Stated[] {
  return (listOf(contract[role]) ?? []).map((entry, index) => {
    checkKinds(`The contract's ${role}[${index}]`, entry, KINDS[role]);
    const { feedback, from, value } = entry as Stated;
    if ([feedback, from, listOf(value)?.length].filter(Boolean).length > 1) {
      throw new InputError(`The contract's ${role}[${index}] may have only one of feedback, from and value.`);
    }
    const lists = Object.fromEntries(LISTS.map((key) => [key, listOf((entry as Stated)[key])]));
    return inCallersOrder({ ...entry, ...lists }, `The contract's ${role}[${index}]`);
  });
}

/** A spec lists an entry's values in the model's order, and gives the caller's as `order`. A manifest does the reverse. */
function inCallersOrder(entry: Stated & { order?: string[] }, what: string): Stated {
  const [order, labels = []] = [listOf(entry.order), entry.labels];
  if (!order?.length) return entry;
  if (entry.model_order || differ(order.toSorted(), [...new Set(labels)].sort()) || order.length !== labels.length) {
    throw new InputError(`${what} has an order, so it needs the same names as labels, and no model_order.`);
  }
  const moved = Object.entries(entry).map(([key, values]) => {
    const follows = PER_ELEMENT.includes(key) && Array.isArray(values) && values.length === labels.length;
    return [key, follows ? order.map((label) => values[labels.indexOf(label)]) : values];
  });
  return { ...Object.fromEntries(moved), model_order: differ(order, labels) ? labels : undefined };
}

function* compareEntries(role: "observations" | "actions", expected: Stated[], actual: Action[]): Generator<Finding> {
  if (!expected.length) return;
  const one = role === "actions" ? "ACTION" : "OBSERVATION";
  const matches = matchEntries(expected, actual);
  for (const [index, { name }] of expected.entries()) {
    if (matches[index] < 0) yield [`${one}_REMOVED`, `${role}[${index}]`, name];
  }
  for (const [at, { name }] of actual.entries())
    if (!matches.includes(at)) yield [`${one}_ADDED`, role, undefined, name];
  const order = matches.filter((at) => at >= 0);
  if (order.some((at, index) => at < order[index - 1])) {
    yield [`${one}S_REORDERED`, role, order.map((at) => actual[at].name), actual.map(({ name }) => name)];
  }
  for (const [index, old] of expected.entries()) {
    const now = actual[matches[index]];
    for (const [rule, key] of now ? compareEntry(one, old, now) : []) {
      yield [rule, `${role}[${brief(now.name)}].${key}`, old[key], now[key]];
    }
  }
}

function* compareEntry(
  one: "ACTION" | "OBSERVATION",
  old: Stated,
  now: Action,
): Generator<[BreakingRule, keyof Action]> {
  if (differ(old.name, now.name)) yield [`${one}_RENAMED`, "name"];
  else if (differ(old.path, now.path)) yield ["PATH_CHANGED", "path"];
  else if (differ(old.tensor, now.tensor)) yield ["TENSOR_RENAMED", "tensor"];
  const kind = old.kind ?? (old.sizes ? "discrete" : old.low || old.high ? "continuous" : undefined);
  if (differ(kind, now.sizes ? "discrete" : "continuous")) return yield ["KIND_CHANGED", "sizes"];
  if (differ(old.dtype, now.dtype)) yield ["DTYPE_CHANGED", "dtype"];
  if (differ(old.signal, now.signal)) yield [now.signal ? "SIGNAL_CHANGED" : "KEY_MISSING", "signal"];
  if (old.masked === false && now.masked) yield ["MASK_REQUIRED", "masked"];
  if (old.distribution && !now.distribution) yield ["KIND_CHANGED", "distribution"];
  if (differ(old.shape, now.shape)) return yield ["SHAPE_CHANGED", "shape"];

  for (const key of ["stiffness", "damping"] as const) {
    if (old[key] != null && !sameValue(old[key], now[key])) yield [now[key] ? "GAINS_CHANGED" : "KEY_MISSING", key];
  }
  const size = sizeOf(now.shape);
  const spread = <T>(list?: T[]) => (list?.length === 1 ? Array<T>(size).fill(list[0]) : list);
  for (const key of ["low", "high"] as const) {
    const [before, after] = [spread(old[key]), now[key]];
    const reach = (bound?: number | null) => (bound == null ? Infinity : key === "low" ? -bound : bound);
    const grew = (bound: number | null, i: number) =>
      reach(after?.[i]) > reach(bound) && !isClose(reach(after?.[i]), reach(bound));
    if (before && before.length !== size) yield ["SHAPE_CHANGED", key];
    else if (one === "ACTION" && before?.some(grew)) yield ["ACTION_BOUNDS_WIDENED", key];
    else if (one !== "ACTION" && !after && before?.some(Number.isFinite)) yield ["KEY_MISSING", key];
  }
  const lists = {
    sizes: old.shape ? spread(old.sizes) : old.sizes,
    start: spread(old.start),
    units: spread(old.units),
  };
  for (const key of ["sizes", "start", "labels", "units"] as const) {
    const [before, after] = [key === "labels" ? old.labels : lists[key], now[key]];
    if (!before || !differ(before, after)) continue;
    const grew = before.length === after?.length && before.every((each, i) => each <= after[i]);
    if (!after) yield ["KEY_MISSING", key];
    else if (key === "labels" && !differ(before.toSorted(), after.toSorted())) yield ["LABELS_REORDERED", key];
    else if (key !== "sizes" || one === "ACTION" || !grew) yield [changed(key), key];
  }
}

function changed<Key extends string>(key: Key) {
  return `${key.toUpperCase()}_CHANGED` as `${Uppercase<Key>}_CHANGED`;
}

/** PEP 440 ranges over release numbers, such as ">=1.2,<2", "~=1.2" or "1.*". */
function isInRange(version: string, range: string): boolean {
  const own = version.split(".").map(Number);
  return String(range)
    .split(",")
    .every((clause) => {
      const [, op = "==", digits, star] = /^\s*(~=|[=!<>]=|[<>])?\s*(\d+(?:\.\d+)*)(\.\*)?\s*$/.exec(clause) ?? [];
      if (!digits) throw new InputError(`The contract's trainer_version, ${brief(range)}, is not like ">=1.2,<2".`);
      const parts = digits.split(".").map(Number);
      const orderOver = (count: number) =>
        Array.from({ length: count }, (_, i) => (own[i] ?? 0) - (parts[i] ?? 0)).find(Boolean) ?? 0;
      const order = orderOver(star ? parts.length : Math.max(3, parts.length));
      if (op === "~=") return order >= 0 && !orderOver(parts.length - 1);
      return op === "!=" ? order !== 0 : op.includes(order < 0 ? "<" : order > 0 ? ">" : "=");
    });
}

/** A key that is misspelt, or `"false"` for `false`, would otherwise go unchecked. */
function checkKinds(what: string, table: object, kindsByKey: Record<string, string[]>): void {
  checkKeys(what, table, Object.keys(kindsByKey));
  for (const [key, value] of Object.entries(table)) {
    const kinds = kindsByKey[key];
    if (listOf(value)?.some((each) => each !== null && !kinds.includes(typeof each))) {
      throw new InputError(`${what} has ${key}: ${brief(value)}, but it must be of type ${kinds.join(" or ")}.`);
    }
  }
}
