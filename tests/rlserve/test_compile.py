"""`rlserve compile` as a command. tests/hosts/compiled runs what it writes."""

import pytest

import rlserve
from rlserve.compiling.zig import PLATFORMS
from tests.support.policies import stored


def test_c_is_the_default_and_it_says_what_memory_it_needs(cli, tmp_path):
    result = cli("compile", stored("8-64-64-4"), "-o", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy_8_64_64_4.c", "policy_8_64_64_4.h"]
    assert "Flash: about 3" in result.out
    assert "bytes of stack, and 96 for each agent" in result.out


def test_the_same_policy_gives_the_same_files(tmp_path):
    first, second = (
        rlserve.compile(source, tmp_path / folder, name="same").files
        for source, folder in ((stored("recurrent"), "a"), (stored("recurrent").read_bytes(), "b"))
    )
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]


def test_it_writes_over_its_own_files_alone(cli, tmp_path):
    command = ["compile", stored("gaussian"), "-o", tmp_path]
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    (tmp_path / "gaussian.h").unlink()
    (tmp_path / "gaussian.c").write_text("// Mine.")
    assert cli(*command).status == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["// Mine."]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("c51", [], "cannot be compiled: it uses Conv"),
        ("gaussian", ["--target=cuda", "--arch=90"], "arch cannot be '90'. Choose from: sm_75"),
        ("gaussian", ["--target=ptx"], "target cannot be 'ptx'. Choose from: c, wasm, library, cuda"),
        ("gaussian", ["--name=../up"], "must be an identifier, such as 'up'"),
        ("gaussian", ["--extras=vaule"], "no extra named 'vaule'"),
        ("gaussian", ["--target=wasm", "--fma"], "fma is only for the target c or library"),
        ("gaussian", ["--target=library", "--platform=amiga"], "Choose from: linux-x86_64"),
    ],
)
def test_it_says_what_is_wrong_and_writes_nothing(cli, tmp_path, name, flags, message):
    result = cli("compile", stored(name), "-o", tmp_path / "out", *flags)
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False), result


@pytest.mark.slow
def test_one_machine_builds_for_every_platform(tmp_path):
    rlserve.compile(stored("recurrent"), tmp_path, name="p", target="library", platforms=PLATFORMS)
    # Each format's own mark of the processor, from the ELF, PE and Mach-O specifications.
    for path, mark in {
        "linux-x86_64/libp.so": b"\3\0\x3e\0",
        "linux-arm64/libp.so": b"\3\0\xb7\0",
        "windows-x86_64/p.dll": b"PE\0\0\x64\x86",
        "windows-arm64/p.dll": b"PE\0\0\x64\xaa",
        "macos-x86_64/libp.dylib": b"\xcf\xfa\xed\xfe\7\0\0\1",
        "macos-arm64/libp.dylib": b"\xcf\xfa\xed\xfe\x0c\0\0\1",
    }.items():
        assert mark in (tmp_path / path).read_bytes()[:256], path
