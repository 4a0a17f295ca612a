import { type Contract, requireFit } from "./contract.js";
import type { Open } from "./engine.js";
import { checkKeys } from "./errors.js";
import { isWasm, readBytes, readManifest, type Source } from "./file.js";
import { Policy } from "./policy.js";
import { openWasm } from "./wasm.js";

export interface LoadOptions {
  /** A contract, as parsed JSON. A policy that breaks it is refused. */
  expect?: Contract;
  /** Check the checksum, and replay the file's reference trajectory here. True by default. */
  verify?: boolean;
}

export async function loadWith(openOnnx: Open, source: Source, options: LoadOptions): Promise<Policy> {
  checkKeys("The second argument of load", options, ["expect", "verify"]);
  const { expect, verify = true } = options;
  const name = typeof source === "string" || source instanceof URL ? String(source) : "The policy";
  const bytes = await readBytes(source);
  const manifest = readManifest(bytes, { verify, name });
  if (expect !== undefined) requireFit(name, expect, manifest);
  return new Policy(manifest, await (isWasm(bytes) ? openWasm : openOnnx)(bytes, manifest, name, verify));
}
