/** Reads a policy file and verifies it whole, without running it. */

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import { brief, checkKeys, IncompatibleModelError, InputError, InvalidModelError, isRecord } from "./errors.js";
import { type Entry, type Manifest, sizeOf } from "./manifest.js";

export type Source = string | URL | Uint8Array | ArrayBuffer | Blob | Response;

const FORMAT = 1;
const MANIFEST_KEY = "rlserve.manifest";
const METADATA_FIELD = 14;
const utf8 = new TextDecoder();

/** A string is a URL in a browser, and a path in Node. */
export async function readBytes(source: Source): Promise<Uint8Array<ArrayBuffer>> {
  if (source instanceof Uint8Array) return new Uint8Array(source); // A copy, as the caller may reuse it at once.
  if (source instanceof ArrayBuffer) return new Uint8Array(source.slice());
  if (source instanceof Blob) return new Uint8Array(await source.arrayBuffer());
  if (typeof source !== "string" && !(source instanceof URL || source instanceof Response)) {
    throw new InputError(`A policy is loaded from a path, a URL or bytes, not from ${brief(source)}.`);
  }
  type Node = {
    process?: { getBuiltinModule?(name: string): { readFile(path: string | URL): Promise<Uint8Array<ArrayBuffer>> } };
  };
  const files = (globalThis as Node).process?.getBuiltinModule?.("node:fs/promises");
  try {
    if (files && !(source instanceof Response) && !/^https?:/.test(String(source))) return await files.readFile(source);
    const response = source instanceof Response ? source : await fetch(source);
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (error) {
    throw new InputError(
      `Cannot read ${(source as Response).url ?? source}: ${(error as Error).message}. Check the path.`,
    );
  }
}

/** The manifest of a policy's bytes, once its format and, with `verify`, its checksum are seen to be right. */
export function readManifest(
  data: Uint8Array | ArrayBuffer,
  options: { verify?: boolean; name?: string } = {},
): Manifest {
  checkKeys("The second argument of readManifest", options, ["verify", "name"]);
  const { verify = true, name = "The policy" } = options;
  const bytes = data instanceof ArrayBuffer ? new Uint8Array(data) : data;
  if (!(bytes instanceof Uint8Array)) throw new InputError(`readManifest takes bytes, not ${brief(data)}.`);
  if (typeof verify !== "boolean") throw new InputError(`verify is ${brief(verify)}, but must be true or false.`);
  const invalid = (fault: string) => new InvalidModelError(`${name} ${fault}`);
  if (!bytes.length) throw invalid("is empty (0 bytes). Copy or export it again.");
  if (utf8.decode(bytes.subarray(0, 23)) === "version https://git-lfs") {
    throw invalid("is a Git LFS pointer, not the policy itself. Run `git lfs pull`.");
  }
  if (bytes[0] !== 0x08 && !isWasm(bytes)) {
    throw invalid("is not an ONNX file or WebAssembly. Pass a file that `rlserve export` or `rlserve compile` wrote.");
  }
  let text: Uint8Array | undefined;
  let document: unknown;
  try {
    text = isWasm(bytes) ? customSection(bytes) : metadataValue(bytes);
    document = text && JSON.parse(utf8.decode(text));
  } catch {
    throw invalid(`is truncated or damaged: its ${bytes.length} bytes do not form a policy. Copy or export it again.`);
  }
  if (!text && isWasm(bytes)) throw invalid("is WebAssembly with no rlserve manifest. Make it with `rlserve compile`.");
  if (!text) throw invalid("is an ONNX model with no rlserve manifest. Make it a policy with `rlserve adopt`.");
  if (!isRecord(document) || !Number.isInteger(document.model_format_version)) {
    throw invalid("has a damaged manifest: it has no whole-number model_format_version. Export it again.");
  }
  const unknown = Array.isArray(document.requires) ? document.requires : [];
  if (document.model_format_version !== FORMAT || unknown.length) {
    const needs = unknown.length ? `requires ${brief(unknown)}` : `is in model format ${document.model_format_version}`;
    throw new IncompatibleModelError(`${name} ${needs}, but this package reads plain format ${FORMAT}. Upgrade it.`);
  }
  if (verify && !matchesChecksum(bytes, text, String(document.sha256))) {
    throw invalid("does not match its checksum: it was damaged or edited after export. Copy or export it again.");
  }
  const manifest = completed(document);
  if (!manifest) throw invalid("has a damaged manifest: a key is missing or of the wrong kind. Export it again.");
  return manifest;
}

export function isWasm(bytes: Uint8Array): boolean {
  return utf8.decode(bytes.subarray(0, 4)) === "\0asm";
}

function customSection(module: Uint8Array): Uint8Array | undefined {
  for (const sections = new Reader(module.subarray(8)); sections.hasMore; ) {
    const [kind, section] = [sections.varint(), new Reader(sections.sized())];
    if (kind === 0 && utf8.decode(section.sized()) === MANIFEST_KEY) return section.rest;
  }
}

function metadataValue(model: Uint8Array): Uint8Array | undefined {
  const pair = fields(model, METADATA_FIELD).find((each) => utf8.decode(fields(each, 1)[0]) === MANIFEST_KEY);
  return pair && fields(pair, 2)[0];
}

/** The contents of a protobuf message's length-delimited fields that have this number. */
function fields(message: Uint8Array, wanted: number): Uint8Array[] {
  const found: Uint8Array[] = [];
  for (const reader = new Reader(message); reader.hasMore; ) {
    const tag = reader.varint();
    if (tag === wanted * 8 + 2) found.push(reader.sized());
    else if (tag % 8 === 0) reader.varint();
    else reader.take(tag % 8 === 2 ? reader.varint() : tag % 8 === 1 ? 8 : 4);
  }
  return found;
}

/** Protobuf and WebAssembly write their numbers and lengths in the same way. */
class Reader {
  constructor(public rest: Uint8Array) {}

  get hasMore(): boolean {
    return this.rest.length > 0;
  }

  take(length: number): Uint8Array {
    if (!(length <= this.rest.length)) throw new RangeError("truncated");
    const taken = this.rest.subarray(0, length);
    this.rest = this.rest.subarray(length);
    return taken;
  }

  varint(): number {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const [byte] = this.take(1);
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
  }

  sized(): Uint8Array {
    return this.take(this.varint());
  }
}

function matchesChecksum(bytes: Uint8Array, manifest: Uint8Array, recorded: string): boolean {
  // One character for each byte, so that a position in the text is one in the file.
  const place = new TextDecoder("latin1").decode(manifest).lastIndexOf(recorded);
  if (place < 0 || recorded.length !== 64) return false;
  const at = manifest.byteOffset - bytes.byteOffset + place;
  const hash = sha256.create().update(bytes.subarray(0, at)).update(new Uint8Array(64).fill(48));
  return bytesToHex(hash.update(bytes.subarray(at + 64)).digest()) === recorded;
}

/** Fills in the keys that a writer may leave out. Loading then holds the rest to the graph. */
function completed(document: Record<string, unknown>): Manifest | undefined {
  const absent = { requires: [], source: {}, state: [], defaults: {}, extras: [], metadata: {} };
  const manifest = { ...absent, ...document } as unknown as Manifest;
  const named = (each: Partial<Entry>) =>
    isRecord(each) && typeof each.name === "string" && typeof each.tensor === "string" && Array.isArray(each.shape);
  const { observations, actions, state, extras, defaults, source, noise, id } = manifest;
  for (const list of [observations, actions, state]) {
    if (!Array.isArray(list) || !list.every(named)) return;
    if ((["name", "tensor"] as const).some((key) => new Set(list.map((each) => each[key])).size < list.length)) return;
  }
  if (!observations.length || !actions.length || !Array.isArray(extras) || !isRecord(defaults)) return;
  if (!isRecord(source) || !Number.isInteger(noise) || typeof id !== "string") return;
  for (const entry of [...observations, ...actions]) {
    const branches = entry.sizes && sizeOf(entry.shape);
    if (entry.sizes?.length !== branches || entry.start?.length !== branches) return;
    entry.path ??= [];
  }
  for (const action of actions) action.masked ??= false;
  return manifest;
}
