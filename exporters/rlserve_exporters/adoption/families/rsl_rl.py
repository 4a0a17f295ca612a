"""Isaac Lab, legged_gym and other users of rsl_rl. Their export holds a Gaussian's mean, and no stddev."""

from rlserve_exporters.adoption.analyse import input_roles
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.families.common import observations_of
from rlserve_exporters.adoption.heads.units import final_steps
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.format.spec import ActionSpec, Spec

_SIGNATURES = [
    ({"obs"}, {"actions"}),
    ({"obs", "h_in"}, {"actions", "h_out"}),
    ({"obs", "h_in", "c_in"}, {"actions", "h_out", "c_out"}),
]
_NETWORKS = ("actor.0.", "student.0.", "mlp.0.")


def recognise(probe: Probe) -> Family | None:
    graph = probe.model.graph
    if not (
        probe.model.producer_name == "pytorch"
        and (set(probe.inputs), set(probe.outputs)) in _SIGNATURES
        and all(size.dim_value for value in graph.input for size in value.type.tensor_type.shape.dim)
        and any(name.startswith(_NETWORKS) for name in probe.weight_names)
        and _comes_from_a_dense_layer(probe, "actions")
        and not probe.is_random("actions")
    ):
        return None
    note = "The action is the network's mean, unscaled. Give scale and offset in a spec to get joint targets."
    if not probe.made_by(probe.behind_views("actions"), "Gemm"):
        note = "The action is the graph's own, with the ops that follow its last layer. A spec can scale it further."
    return Family(title="Isaac Lab or rsl_rl", spec=actor_spec(probe), source={"trainer": "rsl_rl"}, notes=(note,))


def _comes_from_a_dense_layer(probe: Probe, tensor: str) -> bool:
    """Whether only ordinary ops follow the last layer: a slice that takes the mean, a tanh, a clip or a scale."""
    start = final_steps(probe, tensor)[1]
    if cut := probe.made_by(start, "Slice", "Gather", "Split"):
        return _comes_from_a_dense_layer(probe, cut.input[0])
    return probe.made_by(start, "Gemm", "MatMul") is not None


def actor_spec(probe: Probe) -> Spec:
    state = input_roles.recurrent_state(probe)
    kept = {key for each in state for key in each.source}
    return Spec(
        observations=observations_of([name for name in probe.inputs if name not in kept]),
        actions=(ActionSpec(source="actions", distribution="deterministic"),),
        state=state,
    )
