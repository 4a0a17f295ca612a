import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.editing import edited

NASTY = '<b a="1">&]]>\n::error::x%0A\r\x1b[2J\x00##[error]\u2028'


@pytest.fixture
def arguments(exported, tmp_path):
    """A file that passes with a warning, and one that fails on a hostile label."""
    new = edited(
        exported("arm"),
        tmp_path / "a,b::c.onnx",
        manifest=lambda m: m["actions"][1].update(labels=[NASTY, "hold", "close"], name=NASTY),
    )
    contract = {"actions": [{"distribution": "beta"}, {"labels": ["open", "hold", "close"]}]}
    (tmp_path / "contract.json").write_text(json.dumps(contract))
    return ["check", exported("arm"), new, "--against", tmp_path / "contract.json", "--format"]


def test_json(cli, arguments):
    result = cli(*arguments, "json")
    report = json.loads(result.out)
    assert (result.status, report["ok"], [file["ok"] for file in report["files"]]) == (1, False, [True, False])
    finding = report["files"][1]["findings"][0]
    assert list(finding) == ["rule", "level", "place", "old", "new", "message", "fix", "waived"]
    assert (finding["rule"], finding["new"][0]) == ("LABELS_CHANGED", NASTY)


def test_junit(cli, arguments):
    passed, failed = ElementTree.fromstring(cli(*arguments, "junit").out)
    assert [(s.get("tests"), s.get("failures"), len(s)) for s in (passed, failed)] == [("2", "0", 2), ("2", "1", 2)]
    assert failed.find("testcase/failure").get("type") == "LABELS_CHANGED"
    assert "&]]>" in failed.find("testcase/failure").text
    assert not failed.findall(".//b")


def test_github(cli, arguments):
    lines = cli(*arguments, "github").out.splitlines()
    assert [re.match(r"::\w+|ok|FAIL", line)[0] for line in lines] == [
        "::warning",
        "ok",
        "::error",
        "::warning",
        "FAIL",
    ]
    assert re.match(r"::error file=[^:,]*a%2Cb%3A%3Ac\.onnx,title=LABELS_CHANGED::", lines[2])
    assert "x%250A" in lines[2]


@pytest.mark.parametrize("format", ["text", "json", "junit", "github"])
def test_no_format_lets_a_label_start_a_line_or_reach_the_terminal(cli, arguments, format):
    text = cli(*arguments, format).out
    assert text.replace("\n", "").isprintable()
    assert "##[" not in text
    assert not re.search(r"^\s*::error::", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("nothing.onnx", "Cannot read nothing.onnx"),
        ("--against nothing.toml", "Cannot read the contract"),
        ("--format xml", "'xml' is not one of"),
        ("--drift", "Pass the older one"),
        ("--max-kl 1", "--max-kl has no effect without --drift"),
        ("--waive UNITS_CHANGED", "no reason"),
        ("--spec examples/cartpole.spec.toml", "use --against"),
    ],
)
def test_a_check_that_cannot_run_exits_with_2(cli, exported, more, message):
    result = cli("check", exported("arm"), *more.split())
    assert (result.status, result.out, message in result.err) == (2, "", True)


def test_a_file_that_cannot_be_read_does_not_stop_the_others(cli, arguments, tmp_path):
    _, good, bad, *flags = arguments
    absent = [tmp_path / "one.onnx", tmp_path / "two.onnx"]
    result = cli("check", absent[0], good, absent[1], bad, *flags, "json")
    assert (result.status, [file["ok"] for file in json.loads(result.out)["files"]]) == (2, [True, False])
    assert [str(path) in line for path, line in zip(absent, result.err.splitlines(), strict=True)] == [True, True]
    assert cli("check", good, bad, "--against", absent[0]).err.count("error:") == 1
