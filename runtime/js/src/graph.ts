/** A policy's graph on onnxruntime, once it is seen to agree with its manifest. */

import * as ort from "onnxruntime-web";
import { InvalidModelError, RlserveError } from "./errors.js";
import { type Action, inputShapes, type Manifest, outputShapes, type StoredTensor } from "./manifest.js";
import { type Layout, layoutOf } from "./structure.js";

export interface Graph {
  session: ort.InferenceSession;
  released: boolean;
  manifest: Manifest;
  inputs: Map<string, number[]>;
  outputs: string[];
  discrete: Action[];
  observationLayout: Layout;
  actionLayout: Layout;
}

const VERSIONS = ["trainer_major_version", "trainer_minor_version", "trainer_patch_version", "model_format_version"];
const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array, bool: Uint8Array, int64: BigInt64Array };

let queue: Promise<unknown> = Promise.resolve();
const ignore = () => {};

/** onnxruntime-web holds its WebAssembly stack across awaits, so calls on any of its sessions must not overlap. */
export function serialised<T>(work: () => Promise<T>): Promise<T> {
  const result = queue.then(work);
  queue = result.then(ignore, ignore);
  return result;
}

export async function openGraph(bytes: Uint8Array, manifest: Manifest, name: string, verify: boolean): Promise<Graph> {
  ort.env.wasm.numThreads ??= 1; // Workers cost a small policy more than they save.
  let session: ort.InferenceSession | undefined;
  try {
    session = await ort.InferenceSession.create(bytes, { executionProviders: ["wasm"], logSeverityLevel: 4 });
    const [inputs, outputs] = [inputShapes(manifest), outputShapes(manifest)];
    const fault = disagreement(session, inputs, outputs) ?? (verify ? await mismatch(session, manifest) : undefined);
    if (fault) throw new InvalidModelError(`${name} ${fault}. Export it again.`);
    return {
      session,
      released: false,
      manifest,
      inputs,
      outputs: [...outputs.keys()],
      discrete: manifest.actions.filter((action) => action.sizes),
      observationLayout: layoutOf(manifest.observations),
      actionLayout: layoutOf(manifest.actions),
    };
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

function disagreement(session: ort.InferenceSession, inputs: Graph["inputs"], outputs: Graph["inputs"]) {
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
