/** A policy's graph on onnxruntime, once it is seen to agree with its manifest. */

import * as ort from "onnxruntime-web/wasm";
import type { Engine, Open, Results, Step } from "./engine.js";
import { InvalidModelError, RlserveError } from "./errors.js";
import { inputShapes, type Manifest, outputShapes, SAMPLING_KEYS, type StoredTensor, sizeOf } from "./manifest.js";
import { fillNoise } from "./noise.js";
import type { Flat } from "./types.js";

type Shapes = Map<string, number[]>;

const VERSIONS = ["trainer_major_version", "trainer_minor_version", "trainer_patch_version", "model_format_version"];
const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array, bool: Uint8Array, int64: BigInt64Array };

let queue: Promise<unknown> = Promise.resolve();
const ignore = () => {};

/** onnxruntime-web holds its WebAssembly stack across awaits, so calls on any of its sessions must not overlap. */
function serialised<T>(work: () => Promise<T>): Promise<T> {
  const result = queue.then(work);
  queue = result.then(ignore, ignore);
  return result;
}

export const openOnnx: Open = (...file) => serialised(() => open(...file));

async function open(bytes: Uint8Array, manifest: Manifest, name: string, verify: boolean): Promise<Engine> {
  ort.env.wasm.numThreads ??= 1; // Workers cost a small policy more than they save.
  let session: ort.InferenceSession | undefined;
  try {
    session = await ort.InferenceSession.create(bytes, { executionProviders: ["wasm"], logSeverityLevel: 4 });
    const [inputs, outputs] = [inputShapes(manifest), outputShapes(manifest)];
    const fault = disagreement(session, inputs, outputs) ?? (verify ? await mismatch(session, manifest) : undefined);
    if (fault) throw new InvalidModelError(`${name} ${fault}. Export it again.`);
    return new Session(session, manifest);
  } catch (error) {
    await session?.release();
    const text = error instanceof Error ? error.message : String(error);
    if (error instanceof RlserveError) throw error;
    if (text.includes("no available backend")) {
      throw new RlserveError(`onnxruntime-web did not start: ${text}. Serve its .wasm and .mjs files beside it.`);
    }
    throw new InvalidModelError(`${name} has a graph that cannot run: ${text}. Export it again.`, { cause: error });
  }
}

class Session implements Engine {
  readonly #session: ort.InferenceSession;
  readonly #manifest: Manifest;
  readonly #shapes: Shapes;
  /** The tensors' names, in the manifest's order. A string that is built anew must be hashed anew as a key. */
  readonly #names: Record<"observations" | "masks" | "state" | "actions" | "nextState" | "outputs", string[]>;

  constructor(session: ort.InferenceSession, manifest: Manifest) {
    const named = (prefix: string, entries: { tensor: string }[]) => entries.map(({ tensor }) => prefix + tensor);
    const { observations, actions, state } = manifest;
    const discrete = actions.filter(({ sizes }) => sizes);
    this.#session = session;
    this.#manifest = manifest;
    this.#shapes = inputShapes(manifest);
    this.#names = {
      observations: named("obs__", observations),
      masks: named("mask__", discrete),
      state: named("state__", state),
      actions: named("action__", actions),
      nextState: named("next_state__", state),
      outputs: [...outputShapes(manifest).keys()],
    };
  }

  async run(step: Step, extras: readonly string[]): Promise<Results> {
    const [names, feeds] = [this.#names, this.#feeds(step)];
    // Not every op takes an empty batch.
    const results = step.members.length
      ? await serialised(() => this.#session.run(feeds, [...new Set([...names.outputs, ...extras])]))
      : {};
    const floats = (name: string) => (results[name]?.data ?? new Float32Array()) as Float32Array;
    const action = (name: string, index: number): Flat =>
      results[name] || !this.#manifest.actions[index].sizes ? floats(name) : new Int32Array();
    return {
      actions: names.actions.map(action),
      extras: extras.map(floats),
      logProb: floats("log_prob"),
      state: names.nextState.map(floats),
    };
  }

  release(): Promise<void> {
    return serialised(() => this.#session.release());
  }

  #feeds(step: Step): Record<string, ort.Tensor> {
    const [{ members, resets }, { defaults, noise }] = [step, this.#manifest];
    const feeds: Record<string, ort.Tensor> = {};
    const feed = <T extends Flat | Uint8Array>(name: string, values: T): T => {
      feeds[name] = new ort.Tensor(values as Float32Array, [members.length, ...(this.#shapes.get(name) ?? [])]);
      return values;
    };
    const zeros = (name: string) => feed(name, new Float32Array(members.length * sizeOf(this.#shapes.get(name) ?? [])));
    for (const [index, name] of this.#names.observations.entries()) feed(name, step.observations[index]);
    for (const [index, name] of this.#names.masks.entries()) {
      const mask = step.masks[index];
      mask ? feed(name, mask) : zeros(name).fill(1);
    }
    for (const name of SAMPLING_KEYS) if (defaults[name] !== undefined) zeros(name).set(step[name]);
    for (const [index, name] of this.#names.state.entries()) {
      const values = zeros(name);
      for (const [row, { state }] of members.entries()) {
        if (!resets?.[row]) values.set(state[index], row * state[index].length);
      }
    }
    if (noise) {
      const values = zeros("noise");
      for (const [row, { key, t }] of members.entries()) fillNoise(key, t, noise, values, row * noise);
    }
    return feeds;
  }
}

function disagreement(session: ort.InferenceSession, inputs: Shapes, outputs: Shapes) {
  const declared = new Map<string, string>();
  for (const each of [...session.inputMetadata, ...session.outputMetadata]) {
    if (each.isTensor) declared.set(each.name, String(each.shape.slice(1)));
  }
  const wrong =
    session.inputNames.find((name) => !inputs.has(name)) ??
    [...inputs, ...outputs].find(([name, shape]) => declared.get(name) !== String(shape))?.[0];
  return wrong && `disagrees with its manifest about ${JSON.stringify(wrong)}`;
}

/** Replays the reference trajectory, and describes the first output that differs. */
async function mismatch(session: ort.InferenceSession, manifest: Manifest): Promise<string | undefined> {
  const versions = [...manifest.trainer_version.split(".").map(Number), manifest.model_format_version];
  if (!manifest.reference?.steps?.length) return "has no reference trajectory";
  for (const [number, step] of manifest.reference.steps.entries()) {
    const results = await session.run(Object.fromEntries(session.inputNames.map((n) => [n, decode(step.inputs[n])])));
    const version = VERSIONS.find((name, index) => results[name]?.data[0] !== versions[index]);
    if (version) return `disagrees with its manifest about "${version}"`;
    for (const name of [...outputShapes(manifest).keys(), ...manifest.extras]) {
      const { atol = 0, rtol = 0 } = step.outputs[name];
      const [actual, expected] = [results[name], decode(step.outputs[name])].map(({ data }) =>
        Array.from(data as Float32Array, Number),
      );
      if (!expected.every((value, i) => Math.abs(actual[i] - value) <= atol + rtol * Math.abs(value))) {
        return `does not act as its source did: at step ${number}, output ${name} is off by more than ${atol}`;
      }
    }
  }
}

function decode({ dtype, shape, data }: StoredTensor): ort.Tensor {
  const { buffer } = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  const values = dtype === "float64" ? new Float64Array(buffer) : new ARRAYS[dtype as "float32"](buffer);
  return new ort.Tensor(dtype as "float32", values as Float32Array, shape);
}
