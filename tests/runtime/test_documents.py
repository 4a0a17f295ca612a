import pytest

import rlserve
from rlserve_runtime.support.config_files import read_document

TEXTS = {"a.toml": '# Ångström\nname = "é"\nshape = [4]\n', "a.json": '{"name": "é",\n"shape": [4]}\n'}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, newline, encoding):
    (tmp_path / name).write_bytes(TEXTS[name].replace("\n", newline).encode(encoding))
    assert read_document(tmp_path / name, "spec") == {"name": "é", "shape": [4]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('a = 1\nname = "é"'.encode("cp1252"), "Line 2 .* not UTF-8"),
        ("name = \u201chip\u201d".encode(), "curly quotes"),
        ("name\xa0= 1".encode(), "non-breaking spaces"),
        (b" \n", "is empty"),
        (b"```toml\na = 1\n```", "Remove the ``` lines"),
        (b'{"a": [1, 2,\n]}', "comma before a closing bracket"),
        (b'{\n  // The rate.\n  "a": 1}', "Remove its comments"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (b"a = [1,\nb = 2", "not valid TOML.* line 2"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, data, message):
    (tmp_path / "spec").write_bytes(data)
    with pytest.raises(rlserve.InputError, match=message):
        read_document(tmp_path / "spec", "spec")
