// Shows a manifest. Its text comes from a stranger's file, so it only ever becomes text nodes.

const UNKNOWN_VERSION = "0.0.0";

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function manifestView(name, { reference: _, ...manifest }) {
  const { trainer, algorithm, env } = manifest.source;
  const version = manifest.trainer_version !== UNKNOWN_VERSION && manifest.trainer_version;
  const rows = [
    ["policy", `${manifest.id}, format ${manifest.model_format_version}`],
    ["trained by", [trainer, version, algorithm, env].filter(Boolean).join(" ") || "not stated"],
    ...manifest.observations.map((entry) => ["observation", describe(entry)]),
    ...manifest.actions.map((entry) => ["action", describe(entry)]),
    ...manifest.state.map((entry) => ["state", describe(entry)]),
    ["control period", manifest.control_period ? `${manifest.control_period} s` : "not stated"],
  ];
  return [
    element("h2", name),
    element("table", ...rows.map(([key, value]) => element("tr", element("th", key), element("td", value)))),
    element("details", element("summary", "As JSON"), element("pre", JSON.stringify(manifest, null, 2))),
  ];
}

function describe({ name, dtype = "float32", shape, sizes, distribution, masked, labels, units }) {
  const kind = sizes ? `discrete [${sizes}]` : `${distribution ?? dtype} [${shape}]`;
  const elements = Array.isArray(labels) && labels.map((label, i) => (units?.[i] ? `${label} (${units[i]})` : label));
  return `${name}: ${kind}${masked ? ", masked" : ""}${elements ? `: ${elements.join(", ")}` : ""}`;
}
