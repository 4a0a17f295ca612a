import type { Source } from "./file.js";
import { type LoadOptions, loadWith } from "./load.js";
import type { Policy } from "./policy.js";

export * from "./compiled.js";

/** Opens a `.wasm` or `.onnx` policy: a URL, a path in Node, a `File`, or bytes. Only ONNX downloads onnxruntime. */
export function load(source: Source, options: LoadOptions = {}): Promise<Policy> {
  return loadWith(async (...file) => (await import("./onnx.js")).openOnnx(...file), source, options);
}
