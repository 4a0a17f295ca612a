/** A policy that `rlserve compile --target wasm` wrote. The module takes one row at a time, in its own memory. */

import type { Engine, Open, Results, Step } from "./engine.js";
import { IncompatibleModelError, InvalidModelError } from "./errors.js";
import { choicesOf, inputType, type Manifest, sizeOf } from "./manifest.js";
import type { Flat } from "./types.js";

interface Exports {
  memory: WebAssembly.Memory;
  address(port: number): number;
  step(keyHigh: number, keyLow: number, t: number, temperature: number, epsilon: number, hasMask: number): number;
  self_test(): number;
}

const VERSION = 1;
const BAD_INDEX = 2; // JavaScript makes the module's other checks itself, so that it can say what is wrong.
const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

export const openWasm: Open = async (bytes, manifest, name, verify) => {
  if (manifest.wasm?.version !== VERSION) {
    const found = `has WebAssembly interface ${manifest.wasm?.version}`;
    throw new IncompatibleModelError(`${name} ${found}, but this package reads ${VERSION}. Upgrade it.`);
  }
  try {
    const exports = (await WebAssembly.instantiate(bytes)).instance.exports as unknown as Exports;
    if (verify && exports.self_test()) throw new Error("it does not act as its source did");
    return new Compiled(exports, manifest);
  } catch (error) {
    throw new InvalidModelError(`${name} cannot run: ${(error as Error).message}. Compile it again.`, { cause: error });
  }
};

class Compiled implements Engine {
  readonly #step: Exports["step"];
  readonly #observations: (Flat | Uint8Array)[];
  readonly #masks: Uint8Array[];
  readonly #state: Float32Array[];
  readonly #actions: Flat[];
  readonly #extras: Map<string, Flat>;
  readonly #logProb: Float32Array;
  readonly #nextState: Float32Array[];

  constructor({ memory, address, step }: Exports, { observations, actions, state, extras, wasm }: Manifest) {
    let port = 0;
    const view = <T>(type: keyof typeof ARRAYS, size: number) =>
      new ARRAYS[type](memory.buffer, address(port++), size) as T;
    const states = () => state.map(({ shape }) => view<Float32Array>("float32", sizeOf(shape)));
    this.#step = step;
    this.#observations = observations.map((entry) => view(inputType(entry), sizeOf(entry.shape)));
    this.#masks = actions.filter(({ sizes }) => sizes).map((action) => view("uint8", choicesOf(action)));
    this.#state = states();
    this.#actions = actions.map((action) => view(inputType(action), sizeOf(action.shape)));
    this.#extras = new Map(wasm?.extras.map(({ dtype, shape }, index) => [extras[index], view(dtype, sizeOf(shape))]));
    this.#logProb = view("float32", 1);
    this.#nextState = states();
  }

  async run(step: Step, extras: readonly string[]): Promise<Results> {
    const results = this.runSync(step, extras);
    return { ...results, state: results.state.map((values) => values.slice()) };
  }

  runSync(step: Step, names: readonly string[]): Results {
    const { members, observations, masks, temperature, epsilon, resets } = step;
    const count = members.length;
    const extras = names.map((name) => this.#extras.get(name) as Flat);
    const results = {
      actions: this.#actions.map((view) => rowsOf(view, count)),
      extras: extras.map((view) => rowsOf(view, count)),
      logProb: new Float32Array(count),
      state: count === 1 ? this.#nextState : this.#nextState.map((view) => rowsOf(view, count) as Float32Array),
    };
    const hasMask = masks.some(Boolean);
    for (let row = 0; row < count; row++) {
      const { key, t, state } = members[row];
      for (let i = 0; i < observations.length; i++) readRow(this.#observations[i], observations[i], row);
      for (let i = 0; hasMask && i < masks.length; i++) {
        const mask = masks[i];
        mask ? readRow(this.#masks[i], mask, row) : this.#masks[i].fill(1);
      }
      for (let i = 0; i < state.length; i++) resets?.[row] ? this.#state[i].fill(0) : this.#state[i].set(state[i]);
      if (this.#step(key[0], key[1], t, temperature[row], epsilon[row], +hasMask) & BAD_INDEX) {
        throw new RangeError("the indices of a Gather are out of bounds");
      }
      results.logProb[row] = this.#logProb[0];
      writeRow(results.actions, this.#actions, row);
      writeRow(results.extras, extras, row);
      if (count > 1) writeRow(results.state, this.#nextState, row);
    }
    return results;
  }

  async release(): Promise<void> {}
}

function rowsOf(view: Flat, count: number): Flat {
  return view instanceof Float32Array ? new Float32Array(count * view.length) : new Int32Array(count * view.length);
}

function readRow(view: Flat | Uint8Array, rows: ArrayLike<number>, row: number): void {
  for (let i = 0, at = row * view.length; i < view.length; i++) view[i] = rows[at + i];
}

function writeRow(results: Flat[], views: Flat[], row: number): void {
  for (let i = 0; i < views.length; i++) results[i].set(views[i], row * views[i].length);
}
