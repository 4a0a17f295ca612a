"""Every kind of policy acts on WebGPU as on the CPU."""

import pytest

from rlserve_runtime.engines.gpu.providers.bound_graph import Lane
from tests.gpu.parity import compare
from tests.support.cli import python
from tests.support.graphs import assert_stored_for_gpu_tests
from tests.support.policies import MODELS, every_kind, stored

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", every_kind())
def test_200_steps_match_the_cpu_with_capture_on(webgpu, name, monkeypatch):
    graph_ids, run = set(), Lane.launch

    def launch(lane, table, *arguments, **keywords):
        graph_ids.add(lane._runs[table.side][1].get_run_config_entry("gpu_graph_id"))
        assert lane._session.value._sess.is_webgpu_graph_capture_enabled()
        assert lane._session.value.get_session_options().get_session_config_entry("session.disable_cpu_ep_fallback")
        run(lane, table, *arguments, **keywords)

    monkeypatch.setattr(Lane, "launch", launch)
    parity = compare(stored(name), webgpu(name))
    assert parity.holds, parity
    assert graph_ids
    assert "-1" not in graph_ids


def test_the_comparison_can_fail(webgpu):
    parity = compare(stored("recurrent"), webgpu("retrained"), steps=5)
    assert min(parity.action_gap, parity.state_gap) > 0.01
    assert parity.wrong_choices


@pytest.mark.parametrize("name", MODELS)
def test_the_stored_policies_are_current(exported, name):
    assert_stored_for_gpu_tests(exported(name), name)


def test_the_report_is_written_without_tensorflow(webgpu, tmp_path):
    code = "import sys, benchmarks.gpu; sys.modules['tensorflow'] = None; benchmarks.gpu.main()"
    python(code, "-o", tmp_path / "report.md", "--steps=2", "--batch=4", "--seconds=0")
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.count("| ok |") > len(every_kind())
    assert "| 48-256-LSTM128-12 | 4 |" in report
