"""The published JSON Schemas are current, take every real document, and agree with the code."""

import copy
import json
import runpy
import tomllib

import pytest
from jsonschema import Draft202012Validator

import rlserve
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.format.spec import read_spec
from rlserve_runtime.support import schema
from tests.support.cli import ROOT
from tests.support.policies import every_kind, stored

FROZEN = ROOT / "tests/frozen/0.1.0"
MANIFEST, CONTRACT = (
    Draft202012Validator(json.loads((ROOT / f"docs/{name}.schema.json").read_text()))
    for name in ("manifest", "contract")
)


def test_the_schemas_are_valid_and_current():
    for name, text in runpy.run_path(str(ROOT / "docs/make_schemas.py"))["schemas"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run: python docs/make_schemas.py"
        Draft202012Validator.check_schema(json.loads(text))


def test_every_manifest_and_contract_fits(cli):
    for path in [FROZEN / "policy.onnx", *map(stored, every_kind())]:
        MANIFEST.validate(read_policy_file(path).document)
        CONTRACT.validate(json.loads(cli("inspect", path, "--contract").out))
    CONTRACT.validate(json.loads((FROZEN / "contract.json").read_text()))
    CONTRACT.validate(tomllib.loads((FROZEN / "spec.toml").read_text()))


def changed(document):
    """Copies in which one value, two levels down at most, is of another kind."""
    places = [
        (document, key) for key in document if key not in ("reference", "requires", "model_format_version", "sha256")
    ]
    places += [(entry, key) for role in ("observations", "actions") for entry in document[role] for key in entry]
    for holder, key in places:
        original = holder[key]
        for holder[key] in (-1, 0.5, "Two words", True, [[1]], {"a": []}):
            yield copy.deepcopy(document)
        holder[key] = original


@pytest.mark.parametrize("kind", ["manifest", "contract"])
def test_a_schema_and_the_code_agree_on_every_value(cli, kind):
    if kind == "manifest":
        validator, document = MANIFEST, read_policy_file(stored("recurrent")).document
        document["reference"] = {"steps": []}
    else:
        validator, document = CONTRACT, json.loads(cli("inspect", stored("recurrent"), "--contract").out)
    verdicts = set()
    for each in changed(document):
        try:
            schema.parse(Manifest, each, by_hand=False) if kind == "manifest" else read_spec(each)
            accepted = True
        except (schema.SchemaError, rlserve.InputError):
            accepted = False
        assert validator.is_valid(each) == accepted, each
        verdicts.add(accepted)
    assert verdicts == {True, False}


def test_the_javascript_hosts_rules_are_current():
    made = runpy.run_path(str(ROOT / "runtime/js/make_rules.py"))["source"]()
    assert (ROOT / "runtime/js/src/rules.ts").read_text() == made, "Run: python runtime/js/make_rules.py"
