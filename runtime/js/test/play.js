// Plays conformance vectors. It is handed the package, so that a browser can run it as Node does.

/** Every step's results, laid out as the vectors are, or the error that the step threw. */
export async function play(rlserve, bytes, vectors, { snapshot, alone = false } = {}) {
  const described = (error) => ({ error: error.name, message: error.message, ids: error.ids });
  try {
    const policy = await rlserve.load(bytes, vectors.contract ? { expect: vectors.contract, verify: false } : {});
    const { manifest } = policy;
    const { seed, ids, t, temperature, epsilon, extras } = vectors;
    const options = { seed, t, temperature, epsilon, extras };
    const actor = snapshot
      ? policy.restore(snapshot)
      : alone
        ? policy.agent({ ...options, id: ids[0] })
        : policy.group(ids, options);
    const results = [];
    for (const step of vectors.steps) results.push(await playStep(manifest, actor, step).catch(described));
    const saved = [...actor.snapshot()];
    await policy.release();
    return { results, snapshot: saved };
  } catch (error) {
    return described(error);
  }
}

async function playStep(manifest, actor, step) {
  const lone = !actor.ids;
  const count = lone ? 1 : actor.ids.length;
  // In JSON, null stands for NaN.
  const flat = (rows) => rows.slice(0, count).flatMap((row) => row.map((value) => value ?? Number.NaN));
  const root = {};
  for (const { name, path } of manifest.observations) {
    const keys = ["obs", ...path];
    let parent = root;
    for (const [depth, key] of keys.slice(0, -1).entries()) {
      parent[key] ??= typeof keys[depth + 1] === "number" ? [] : {};
      parent = parent[key];
    }
    if (step.obs[name]) parent[keys.at(-1)] = Float64Array.from(flat(step.obs[name]));
  }
  const mask = Object.fromEntries(Object.entries(step.mask).map(([name, rows]) => [name, flat(rows)]));
  if (lone && step.reset[0]) actor.reset();
  const call = { mask, temperature: step.temperature };
  const decision = await actor[manifest.wasm ? "actSync" : "act"](
    root.obs,
    lone ? call : { ...call, reset: step.reset },
  );
  const rows = (part) => {
    const values = typeof part === "number" ? [part] : [...part];
    const size = values.length / count;
    return Array.from({ length: count }, (_, row) => values.slice(row * size, (row + 1) * size));
  };
  const partAt = (path) => path.reduce((parent, key) => parent[key], decision.action);
  return {
    action: Object.fromEntries(manifest.actions.map(({ name, path }) => [name, rows(partAt(path))])),
    extras: Object.fromEntries(Object.entries(decision.extras).map(([name, values]) => [name, rows(values)])),
    log_prob: rows(decision.logProb).flat(),
  };
}
