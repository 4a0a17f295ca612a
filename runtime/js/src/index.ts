export type { Agent } from "./agent.js";
export type { Contract } from "./contract.js";
export { IncompatibleModelError, InputError, InvalidModelError, RlserveError } from "./errors.js";
export { readManifest } from "./file.js";
export type { Group } from "./group.js";
export type { Action, Entry, Manifest } from "./manifest.js";
export type { AgentId } from "./noise.js";
export { load, type Policy } from "./policy.js";
export type { Decision, GroupDecision, Options } from "./types.js";
