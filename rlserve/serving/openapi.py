"""Builds the OpenAPI document, with the schemas of the current policy."""

import functools
from collections.abc import Container
from urllib.parse import quote

from rlserve.serving import open_inference, schemas
from rlserve.serving.mismatch import Schema
from rlserve.serving.rewards import REWARD
from rlserve.serving.schemas import table
from rlserve.serving.served_policy import LONGEST_ID, ServedPolicy
from rlserve.serving.settings import Settings
from rlserve_runtime.format.manifest import MASK, OBSERVATION
from rlserve_runtime.format.nesting import pack
from rlserve_runtime.format.noise import LIMIT
from rlserve_runtime.format.snapshot import SAMPLING_LIMITS
from rlserve_runtime.format.versions import RELEASE

FIELDS = {
    "obs": "The raw observation, in the environment's structure. A choice may be given by its label.",
    "mask": "1 or true for each allowed choice: one array, or an object of them by action name.",
    "snapshot": "From this agent's last reply. Without it, the agent is new.",
    "reset": "This observation starts a new episode.",
    "id": "Unique to a new agent, or to a single decision. Without it, the server picks one.",
    "seed": "For a new agent, in place of the server's.",
    "t": "The number of a new agent's first decision.",
    "temperature": "For this decision only.",
    "epsilon": "For this decision only.",
    "extras": "Further outputs to compute.",
}

_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_COUNTER = {"type": "integer", "minimum": 0, "maximum": LIMIT - 1}
_ID = {"oneOf": [_TEXT | {"maxLength": LONGEST_ID}, _COUNTER]}
_REFUSALS = {
    "400": "The request is wrong. `field` says where.",
    "401": "The bearer token is missing or wrong.",
    "403": "A page of another site called a server that has no token.",
    "409": "Another policy made the snapshot in mid-episode, or a recent id and t came again with other inputs.",
    "413": "The body or the batch is too large.",
    "415": "The content encoding is unknown.",
    "429": "The queue is full.",
    "500": "The server itself failed.",
    "503": "The decision log or the rewards file cannot be written.",
}
_LARGEST_EXAMPLE = 4096


def document(model: ServedPolicy, settings: Settings) -> Schema:
    base = f"/v2/models/{quote(settings.name)}"
    pages = {
        "/manifest": "What every number means.",
        "/v2": "The server's name and version.",
        "/v2/health/live": "Whether the server runs.",
        "/v2/health/ready": "Whether it can decide.",
        base: "The model's inputs and outputs.",
        f"{base}/ready": "Whether the model can decide.",
    }
    paths = {
        "/act": _post("One decision.", _act_request(model), _act_reply(model)),
        **({"/reward": _reward_route(settings)} if settings.rewards else {}),
        f"{base}/infer": _post("A batch, in the Open Inference Protocol.", _infer_request(model), _OBJECT),
        **{
            path: {"get": {"summary": text, "responses": {"200": _json("OK", _OBJECT)}}} for path, text in pages.items()
        },
        "/metrics": {"get": {"summary": "For Prometheus.", "responses": {"200": {"description": "OK"}}}},
    }
    info = {"title": f"rlserve: {settings.name}", "version": RELEASE, "description": f"Policy {model.manifest.id}."}
    guard = {
        "security": [{"token": []}],
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
    return {"openapi": "3.1.0", "info": info, "paths": paths} | (guard if settings.token else {})


@functools.lru_cache(maxsize=2)  # The current policy, and the one that it replaced.
def act_fields(model: ServedPolicy) -> dict[str, Schema]:
    """Returns the schema of each field of `POST /act`. It is empty for a field that the policy has no use for."""
    manifest = model.manifest
    masks = {a.name: schemas.array({"enum": [0, 1, False, True]}, a.choices) for a in model.discrete}
    by_name = table(masks, [action.name for action in model.discrete if action.masked])
    return {
        "obs": schemas.structured(manifest.observations, schemas.observation),
        "mask": {"oneOf": [*masks.values(), by_name]} if len(masks) == 1 else masks and by_name,
        "snapshot": _TEXT | {"contentEncoding": "base64"},
        "reset": {"type": "boolean"},
        "id": _ID,
        "seed": _COUNTER,
        "t": _COUNTER,
        **{name: {"type": "number", "minimum": 0, "maximum": most} for name, most in SAMPLING_LIMITS.items()},
        "extras": {"type": "array", "items": _TEXT | {"enum": manifest.extras}} if manifest.extras else {},
    }


def _act_request(model: ServedPolicy) -> Schema:
    manifest, masked = model.manifest, [action for action in model.discrete if action.masked]
    unused = SAMPLING_LIMITS.keys() - manifest.sampling.keys()
    fields = {
        name: schema | {"description": FIELDS[name]}
        for name, schema in act_fields(model).items()
        if schema and name not in unused
    }
    request = table(fields, ["obs", *["mask"] * bool(masked)])
    if sum(entry.size for entry in manifest.observations) <= _LARGEST_EXAMPLE:
        example = {"obs": pack(model.layout, list(map(schemas.example, manifest.observations)))}
        request["examples"] = [example | ({"mask": {a.name: [1] * a.choices for a in masked}} if masked else {})]
    return request


def _reward_route(settings: Settings) -> Schema:
    many = {"type": "array", "items": REWARD, "maxItems": settings.max_batch}
    request = {"oneOf": [REWARD, many], "examples": [{"decision_id": "s0-t0-example", "reward": 1}]}
    reply = table({"recorded": {"type": "integer", "description": "How many were appended."}}, ["recorded"])
    return _post("One reward, or an array of them. All are recorded, or none.", request, reply, ("409", "415"))


def _act_reply(model: ServedPolicy) -> Schema:
    actions = model.manifest.actions
    label = (schemas.structured(actions, schemas.label), "The action, with each choice's label in place of its number.")
    fields = {
        "action": (schemas.structured(actions, schemas.action), "In the environment's structure and units."),
        **({"label": label} if model.has_labels else {}),
        "log_prob": ({"type": "number"}, "The action's log-probability, under the mask, temperature and epsilon.")
        if model.manifest.has_log_prob
        else ({"type": "null"}, "A diffusion or flow policy has none."),
        "decision_id": (_TEXT, "Keep it with the reward, to join that to the log."),
        "policy_id": (_TEXT, "The policy that decided."),
        "seed": (_COUNTER, "The noise is derived from the seed, id and t."),
        "id": (_ID, "The agent's id."),
        "t": (_COUNTER, "This decision's number."),
        "reset": ({"type": "boolean"}, "The state was cleared first, as asked or after a swap."),
        "snapshot": (_TEXT, "Send it with the agent's next observation."),
        "extras": (_OBJECT, "The extra outputs that were requested."),
    }
    described = {name: schema | {"description": text} for name, (schema, text) in fields.items()}
    return {"type": "object", "properties": described, "required": list(fields)[:-1]}


def _infer_request(model: ServedPolicy) -> Schema:
    tensor = {
        "name": {"enum": list(open_inference.input_types(model))},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 1}, "minItems": 1},
        "datatype": {"enum": list(open_inference.DATATYPES)},
        "data": {"type": "array"},
        "parameters": _OBJECT,
    }
    output = {"name": {"enum": list(open_inference.output_types(model))}, "parameters": _OBJECT}
    fields = {
        "inputs": {"type": "array", "items": table(tensor, list(tensor)[:3]), "description": "By the graph's names."},
        "outputs": {"type": "array", "items": table(output, ["name"]), "description": "Without it, all of them."},
        "id": _TEXT | {"description": "Echoed in the reply. An agent's id is an input."},
        "parameters": _OBJECT | {"description": "binary_data_output asks for binary tensors."},
    }
    request: Schema = {"type": "object", "properties": fields, "required": ["inputs"]}
    observations = model.manifest.observations
    if sum(entry.size for entry in observations) <= _LARGEST_EXAMPLE:
        data = {OBSERVATION + entry.tensor: schemas.first_values(entry).ravel().tolist() for entry in observations}
        data |= {MASK + action.tensor: [1] * action.choices for action in model.discrete if action.masked}
        inputs = [each for each in open_inference.metadata(model, "")["inputs"] if each["name"] in data]
        request["examples"] = [
            {"inputs": [x | {"shape": [1, *x["shape"][1:]], "data": data[x["name"]]} for x in inputs]}
        ]
    return request


def _post(summary: str, request: Schema, reply: Schema, never: Container[str] = ()) -> Schema:
    error = table({"error": _TEXT, "field": {"type": ["string", "null"]}}, ["error", "field"])
    refusals = {status: _json(text, error) for status, text in _REFUSALS.items() if status not in never}
    return {
        "post": {
            "summary": summary,
            "requestBody": _json(summary, request) | {"required": True},
            "responses": {"200": _json("OK", reply)} | refusals,
        }
    }


def _json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
