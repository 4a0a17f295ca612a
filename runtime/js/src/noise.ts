/** Counter-based noise: a pure function of the seed, the agent's id, the decision's number and the column. */

import { sha256 } from "@noble/hashes/sha2.js";
import { brief, InputError } from "./errors.js";

export type AgentId = number | string;

/** A uint64 as its high and low halves. BigInt would cost more than a small policy's network. */
export type Word = Int32Array;

const TWO_32 = 2 ** 32;
const decisionKey: Word = new Int32Array(2);
const value: Word = new Int32Array(2);

export function checkedCounter(name: string, given: unknown): number {
  if (Number.isSafeInteger(given) && (given as number) >= 0) return given as number;
  throw new InputError(`${name} is ${brief(given)}, but must be a whole number from 0 to 2**53 - 1.`);
}

export function checkedId(id: unknown): AgentId {
  if (typeof id !== "string") return checkedCounter("An id that is not a string", id);
  if (id.isWellFormed()) return id;
  throw new InputError(`The id ${brief(id)} has no UTF-8 form. Remove its lone surrogate.`);
}

export function freshSeed(): number {
  const [high, low] = crypto.getRandomValues(new Uint32Array(2));
  return (high >>> 11) * TWO_32 + low;
}

export function agentKey(seed: number, id: AgentId): Word {
  const key = Int32Array.of(seed / TWO_32, seed);
  if (typeof id === "number") return draw(key, id / TWO_32, id, key);
  const hash = new DataView(sha256(new TextEncoder().encode(id)).buffer);
  return draw(key, hash.getInt32(4, true), hash.getInt32(0, true), key);
}

/** Writes an agent's uniforms for decision `t` to `out[at]` and on. */
export function fillNoise(key: Word, t: number, columns: number, out: Float32Array, at: number): void {
  draw(key, t / TWO_32, t, decisionKey);
  for (let column = 0; column < columns; column++) {
    out[at + column] = ((draw(decisionKey, 0, column, value)[0] >>> 9) + 0.5) / 2 ** 23;
  }
}

/** Output number `(high, low)` of SplitMix64 seeded with `key`. `out` may be `key`. */
function draw(key: Word, high: number, low: number, out: Word): Word {
  const keyHigh = key[0];
  const keyLow = key[1];
  out[0] = high;
  out[1] = low;
  add(out, 0, 1);
  multiply(out, 0x9e3779b9, 0x7f4a7c15);
  add(out, keyHigh, keyLow);
  xorShift(out, 30);
  multiply(out, 0xbf58476d, 0x1ce4e5b9);
  xorShift(out, 27);
  multiply(out, 0x94d049bb, 0x133111eb);
  xorShift(out, 31);
  return out;
}

function add(z: Word, high: number, low: number): void {
  z[1] += low;
  z[0] += high + Number(z[1] >>> 0 < low >>> 0);
}

function multiply(z: Word, high: number, low: number): void {
  const product = Math.imul(z[1], low);
  // The double is within 2^11 of the true product, so what is left without the low half rounds to the high one.
  const carry = ((z[1] >>> 0) * low - (product >>> 0)) / TWO_32 + 0.5;
  z[0] = Math.imul(z[0], low) + Math.imul(z[1], high) + (carry | 0);
  z[1] = product;
}

function xorShift(z: Word, bits: number): void {
  z[1] ^= (z[1] >>> bits) | (z[0] << (32 - bits));
  z[0] ^= z[0] >>> bits;
}
