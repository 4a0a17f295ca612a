import gzip
import re

import pytest

import rlserve
from rlserve.logs.rewards import Rewards, read_rewards

EXPECTED = [("a", 1.5), ("007", -1200.0), ("é", None)]


def read(tmp_path, data, name="rewards", **options):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_rewards(Rewards(paths=(tmp_path / name,), **options)))


@pytest.mark.parametrize(
    "data",
    [
        "decision_id,reward\na,1.5\n007,-1200\né,\n",
        '\ufeff"Decision ID","Note","Reward"\r\n"a","two\r\nlines","$1.50"\r\n,,\r\n007,,"(1,200.00)"\r\né\r\n',
        "sep=;\nRewards in May\n\nREWARD;decisionId;\n1,5;a;\n\u22121.200,00;007;\nNULL;é;\n",
        "id\treward\r a \t150%\rid\treward\r007\t-1.2E+03\ré\t\\N\r".encode("utf-16"),
        '{"decision_id":"a","reward":"1.5"}\r\n\n{"reward":-1200,"decision_id":"007"}\n{"decision_id":"é","at":3}',
    ],
)
def test_files_as_spreadsheets_and_warehouses_write_them(tmp_path, data):
    assert read(tmp_path, data) == EXPECTED


def test_compression_other_columns_and_truth_values(tmp_path):
    data = gzip.compress(b"id,request,clicked\n1,a,TRUE\n2,b,false\n")
    assert read(tmp_path, data, "r.csv.gz", id_column="request", reward_column="clicked") == [("a", 1), ("b", 0)]


def test_the_first_json_line_may_leave_out_its_null_reward(tmp_path):
    assert read(tmp_path, '{"id":"a","at":3}\n{"id":"b","at":4,"reward":1}') == [("a", None), ("b", 1)]


def test_a_number_that_reads_two_ways_needs_its_decimal_mark(tmp_path):
    with pytest.raises(rlserve.InputError, match=r"line 3 .*'1,234'.*--decimal"):
        read(tmp_path, "id;reward\na;0,125\nb;1,234\n")
    assert [read(tmp_path, "id;reward\nb;1,234\n", decimal=mark)[0][1] for mark in ".,"] == [1234, 1.234]
    assert read(tmp_path, "id,reward\nb,1.234\n") == [("b", 1.234)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "is empty"),
        ("a,1\nb,2\n", "--id-column"),
        ("id,reward,Reward\n", "two columns"),
        ("id,reward\na,1,5\n", "Line 2 of"),
        ('id,reward\n"a,1\nb,2\n', "Check its quotes"),
        ("id,reward\na,#DIV/0!\n", "'#DIV/0!'"),
        ("id,reward\na,1e999\n", "finite"),
        ('{"id":"a","reward":[1]}', "finite"),
        ('{"id":1.5,"reward":1}', "the id is 1.5"),
        ('{"id":"a","score":1}', "--reward-column"),
        ('[{"id":"a","reward":1}]', "one whole object on each line"),
        ('# May\n{"id":"a","reward":1}', "Line 1 of"),
        (b"PK\x03\x04", "Export it as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, data, cause):
    with pytest.raises(rlserve.InputError, match=re.escape(cause)):
        read(tmp_path, data)
