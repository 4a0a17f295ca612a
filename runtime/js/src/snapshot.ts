/** Agents as bytes, which Python reads and writes too. docs/format.md lays them out. */

import { sha256 } from "@noble/hashes/sha2.js";
import { brief, IncompatibleModelError, InputError } from "./errors.js";
import { allFinite } from "./inputs.js";
import { type Manifest, SAMPLING_KEYS, SAMPLING_LIMITS, type Sampling, sizeOf } from "./manifest.js";
import { type AgentId, checkedCounter, checkedId } from "./noise.js";

/** What the caller asked for. It outlives a policy: a sampling setting that is left out takes each policy's default. */
export interface RequestedOptions extends Sampling {
  extras: string[];
}

export interface Member extends Sampling {
  id: AgentId;
  seed: number;
  t: number;
  /** One array for each key of the state's shapes. */
  state: Float32Array[];
}

export interface Snapshot {
  kind: "agent" | "group";
  policyId: string;
  seed: number;
  wishes: RequestedOptions;
  shapes: [tensor: string, shape: number[]][];
  members: readonly Member[];
  /** How far the ids that a group removed had come. */
  departed?: { ids: AgentId[]; t: number[]; first_t: number };
}

const MAGIC = 0x53534c52; // "RLSS"
const [VERSION, PREFIX, RECORD, DIGEST] = [1, 12, 32, 32];

export function encode({ kind, policyId, seed, wishes, shapes, members, departed }: Snapshot): Uint8Array {
  const fields = JSON.stringify({
    kind,
    policy_id: policyId,
    seed,
    wishes,
    ids: members.map(({ id }) => id),
    departed,
  });
  // By hand, since an object would put a key like "1" first.
  const state = shapes.map(([key, shape]) => `${JSON.stringify(key)}:[${shape}]`);
  const header = new TextEncoder().encode(`${fields.slice(0, -1)},"state":{${state}}}`);
  const bytes = new Uint8Array(PREFIX + header.length + members.length * memberSize(shapes) + DIGEST);
  const view = new DataView(bytes.buffer);
  for (const [index, value] of [MAGIC, VERSION, header.length].entries()) view.setUint32(4 * index, value, true);
  bytes.set(header, PREFIX);
  let at = PREFIX + header.length;
  for (const member of members) {
    view.setBigInt64(at, BigInt(member.seed), true);
    view.setBigInt64(at + 8, BigInt(member.t), true);
    view.setFloat64(at + 16, member.temperature ?? NaN, true);
    view.setFloat64(at + 24, member.epsilon ?? NaN, true);
    at += RECORD;
  }
  for (const state of shapes.flatMap((_, entry) => members.map((member) => member.state[entry]))) {
    bytes.set(new Uint8Array(state.buffer, state.byteOffset, state.byteLength), at);
    at += state.byteLength;
  }
  bytes.set(sha256(bytes.subarray(0, at)), at);
  return bytes;
}

export function decode(given: unknown): Snapshot {
  const bytes = given instanceof Uint8Array ? new Uint8Array(given) : new Uint8Array();
  const view = new DataView(bytes.buffer);
  if (bytes.length < PREFIX || view.getUint32(0, true) !== MAGIC) {
    throw new InputError("This is not a snapshot. Pass the Uint8Array that snapshot() returned.");
  }
  if (view.getUint32(4, true) !== VERSION) {
    throw new IncompatibleModelError(
      `The snapshot has version ${view.getUint32(4, true)}, but this package reads version ${VERSION}. Upgrade it.`,
    );
  }
  try {
    const body = bytes.subarray(0, -DIGEST);
    if (sha256(body).some((byte, i) => byte !== bytes[body.length + i])) throw new Error("its checksum is wrong.");
    return decodeBody(body, view, PREFIX + view.getUint32(8, true));
  } catch (error) {
    const fault = (error as Error).message;
    throw new InputError(`The snapshot is damaged: ${fault} Restore an earlier one, or start a new agent.`);
  }
}

/** The snapshot's members, with the state that they go on with under this policy. */
export function carried(snapshot: Snapshot, manifest: Manifest, choice: unknown): Member[] {
  if (choice !== undefined && choice !== "reset" && choice !== "keep") {
    throw new InputError(`state is ${brief(choice)}, but must be "reset" or "keep".`);
  }
  const running = snapshot.members.filter(({ state }) => state.some((values) => values.some(Boolean))).length;
  if (choice === "reset" || !running) return snapshot.members.map((each) => ({ ...each, state: zeroState(manifest) }));
  const order = manifest.state.map(({ tensor, shape }) =>
    snapshot.shapes.findIndex((each) => each[0] === tensor && String(each[1]) === String(shape)),
  );
  if (order.includes(-1) || order.length !== snapshot.shapes.length) {
    throw new IncompatibleModelError(
      `The agents' state has other shapes than policy ${manifest.id} expects, so it cannot be kept. ` +
        'Pass state: "reset", or let the episodes finish on the old policy.',
    );
  }
  if (!choice && snapshot.policyId !== manifest.id) {
    throw new IncompatibleModelError(
      `${running} agents are in mid-episode, with state that policy ${snapshot.policyId} made. ` +
        `It may mean nothing to policy ${manifest.id}. Pass state: "reset" or "keep", or let the episodes finish.`,
    );
  }
  return snapshot.members.map((each) => ({ ...each, state: order.map((entry) => each.state[entry]) }));
}

export function zeroState(manifest: Manifest): Float32Array[] {
  return manifest.state.map(({ shape }) => new Float32Array(sizeOf(shape)));
}

function memberSize(shapes: Snapshot["shapes"]): number {
  return shapes.reduce((sum, [, shape]) => sum + 4 * sizeOf(shape), RECORD);
}

function decodeBody(body: Uint8Array, view: DataView, start: number): Snapshot {
  const text = new TextDecoder().decode(body.subarray(PREFIX, start));
  const { kind, policy_id: policyId, seed, wishes, state, ids, departed } = JSON.parse(text);
  const place = (key: string) => text.indexOf(`"${key}":`, text.indexOf('"state":') + 1);
  const shapes = Object.entries<number[]>(state).sort(([one], [other]) => place(one) - place(other));
  const isOneKind = kind === "group" || (kind === "agent" && ids.length === 1);
  if (!isOneKind || new Set(ids).size !== ids.length || body.length - start !== ids.length * memberSize(shapes)) {
    throw new Error("its header does not describe its contents.");
  }
  const members: Member[] = ids.map((id: unknown, row: number) => {
    const at = start + row * RECORD;
    const [seed, t] = [at, at + 8].map((i) => checkedCounter("A seed or t", Number(view.getBigInt64(i, true))));
    const [temperature, epsilon] = SAMPLING_KEYS.map((setting, index) => {
      const value = view.getFloat64(at + 16 + 8 * index, true);
      if (value < 0 || value > SAMPLING_LIMITS[setting]) throw new Error(`an agent's ${setting} is out of range.`);
      return Number.isNaN(value) ? undefined : value;
    });
    return { id: checkedId(id), seed, t, temperature, epsilon, state: [] };
  });
  let at = start + ids.length * RECORD;
  for (const [, shape] of shapes) {
    for (const member of members) {
      const values = new Float32Array(body.slice(at, at + 4 * sizeOf(shape)).buffer);
      if (!allFinite(values)) throw new Error("its state is not finite.");
      member.state.push(values);
      at += values.byteLength;
    }
  }
  for (const t of departed ? [...departed.t, departed.first_t] : []) checkedCounter("A removed agent's t", t);
  const { temperature, epsilon, extras = [] } = wishes;
  const requested = { temperature: temperature ?? undefined, epsilon: epsilon ?? undefined, extras: [...extras] };
  return { kind, policyId, seed: checkedCounter("seed", seed), wishes: requested, shapes, members, departed };
}
