/** What every number that enters or leaves a policy means. docs/format.md defines it. */

export interface Entry {
  name: string;
  tensor: string;
  path: (string | number)[];
  dtype: string;
  shape: number[];
  sizes?: number[];
  start?: number[];
  low?: (number | null)[];
  high?: (number | null)[];
  labels?: string[];
  units?: string[];
  /** Which of a robot's readings or targets it is, such as "joint_pos". */
  signal?: string;
  /** What the graph does to it. `stddev` is an observation's normaliser, or an action's exploration. */
  source?: string;
  feedback?: string;
  from?: string;
  value?: number[];
  outside?: "clip" | "refuse";
  offset?: number[];
  scale?: number[];
  mean?: number[];
  stddev?: number[] | string;
  clip?: number;
  history?: number;
  model_order?: string[];
}

export interface Action extends Entry {
  kind: "discrete" | "continuous";
  masked: boolean;
  distribution?: string;
  /** The PD gains that the application must use. */
  stiffness?: number[];
  damping?: number[];
}

export interface Network {
  weights: string;
  inputs: string[];
  feedback: Entry[];
  history?: Record<string, string>;
  state: { name: string }[];
  constants: Record<string, number>;
  noise: string[];
  extra_sources: Record<string, string>;
}

export interface Sampling {
  temperature?: number;
  epsilon?: number;
}

export interface StoredTensor {
  dtype: string;
  shape: number[];
  data: string;
  atol?: number;
  rtol?: number;
}

export interface Manifest {
  model_format_version: number;
  requires: string[];
  trainer_version: string;
  id: string;
  sha256: string;
  source: Record<string, unknown>;
  observations: Entry[];
  actions: Action[];
  state: { name: string; tensor: string; shape: number[] }[];
  noise: number;
  defaults: Sampling;
  extras: string[];
  control_period?: number;
  terms?: string[];
  wrappers?: string[];
  /** Absent from files of release 0.1. */
  network?: Network;
  metadata: Record<string, unknown>;
  /** Only in a `.wasm` file: its interface's version, and the type of each extra. */
  wasm?: { version: number; extras: { dtype: "float32" | "int32"; shape: number[] }[] };
  /** A `.wasm` file has it inside the module instead. */
  reference?: { steps: { inputs: Record<string, StoredTensor>; outputs: Record<string, StoredTensor> }[] };
}

export const SAMPLING_KEYS = ["temperature", "epsilon"] as const;
export const SAMPLING_LIMITS = { temperature: 1e30, epsilon: 1 };

export function sizeOf(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function choicesOf(entry: Entry): number {
  return (entry.sizes ?? []).reduce((sum, size) => sum + size, 0);
}

/** The type of an observation's graph input. */
export function inputType(entry: Entry): "int32" | "uint8" | "float32" {
  return entry.sizes ? "int32" : entry.dtype === "uint8" ? "uint8" : "float32";
}

/** Whether a clip makes every value finite before the network sees it. */
export function takesInfinity({ outside, low, high, clip, scale }: Entry): boolean {
  if (outside && low && high && ![...low, ...high].includes(null)) return true;
  return clip !== undefined && !scale?.includes(0);
}

/** Every input of the graph, with the shape of one row. */
export function inputShapes(manifest: Manifest): Map<string, number[]> {
  const shapes = new Map<string, number[]>();
  for (const entry of manifest.observations) shapes.set(`obs__${entry.tensor}`, entry.shape);
  for (const entry of manifest.state) shapes.set(`state__${entry.tensor}`, entry.shape);
  for (const action of manifest.actions) if (action.sizes) shapes.set(`mask__${action.tensor}`, [choicesOf(action)]);
  if (manifest.noise) shapes.set("noise", [manifest.noise]);
  for (const setting of SAMPLING_KEYS) if (manifest.defaults[setting] !== undefined) shapes.set(setting, []);
  return shapes;
}

/** The outputs that every decision needs, with the shape of one row. */
export function outputShapes(manifest: Manifest): Map<string, number[]> {
  const shapes = new Map<string, number[]>([["log_prob", []]]);
  for (const action of manifest.actions) shapes.set(`action__${action.tensor}`, action.shape);
  for (const entry of manifest.state) shapes.set(`next_state__${entry.tensor}`, entry.shape);
  return shapes;
}

/** False if an action has no density. The graph's `log_prob` then only tells whether the step is valid. */
export function hasLogProb(manifest: Manifest): boolean {
  return manifest.actions.every(({ distribution }) => distribution !== "implicit");
}
