"""Builds a policy's C into WebAssembly and shared libraries, with the clang that PyPI's `ziglang` carries."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlserve_runtime.compiler.targets.c.files import CFiles
from rlserve_runtime.compiler.targets.c.wasm import wasm_source, with_manifest
from rlserve_runtime.errors import Error
from rlserve_runtime.support.extras import require_extra

_SYSTEMS = {"linux": "linux-none", "windows": "windows-gnu", "macos": "macos.11.0-none"}
_PROCESSORS = {"x86_64": "x86_64", "arm64": "aarch64"}

PLATFORMS = tuple(f"{system}-{processor}" for system in _SYSTEMS for processor in _PROCESSORS)

# With no C runtime, a DLL needs its own entry point, and x86-64 needs a mark that floats are used.
_WINDOWS_START = """
int _fltused;
int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
"""


def this_platform() -> str:
    system, machine = (
        {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform),
        platform.machine().lower(),
    )
    return f"{system}-" + {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)


def build_wasm(files: CFiles) -> bytes:
    stack = files.footprint.stack + -files.footprint.stack % 16
    flags = ["-target", "wasm32-freestanding", "-msimd128", "-Wl,--no-entry", f"-Wl,-z,stack-size={stack}"]
    (module,) = _built(files, wasm_source(files), flags, ["policy.wasm"]).values()
    return with_manifest(module, files)


def library_file(name: str, platform: str) -> str:
    return {"linux": f"lib{name}.so", "windows": f"{name}.dll", "macos": f"lib{name}.dylib"}[platform.split("-")[0]]


def build_library(files: CFiles, platform: str, fma: bool) -> dict[str, bytes]:
    """Returns the library's files by name. With `fma`, x86-64 needs AVX2, and otherwise any processor will do."""
    name, (system, processor) = files.interface.name, platform.split("-")
    cpu = "x86_64_v3" if fma and processor == "x86_64" else "baseline"
    flags = ["-target", f"{_PROCESSORS[processor]}-{_SYSTEMS[system]}", f"-mcpu={cpu}", "-shared", "-fPIC"]
    file = library_file(name, platform)
    if system == "windows":
        flags += [f"-D{name.upper()}_API=__declspec(dllexport)", f"-Wl,--out-implib,{name}.lib"]
        flags.append("-rtlib=compiler-rt")  # It has the stack probe that Windows requires of a large frame.
        return _built(files, files.source + _WINDOWS_START, flags, [file, f"{name}.lib"])
    flags.append(f"-Wl,-install_name,@rpath/{file}" if system == "macos" else f"-Wl,-soname,{file}")
    return _built(files, files.source, flags, [file])


def _built(files: CFiles, source: str, flags: Sequence[str], outputs: Sequence[str]) -> dict[str, bytes]:
    require_extra("compile", "Building a binary", "ziglang")
    command = [sys.executable, "-m", "ziglang", "cc", "-O2", "-s", "-ffreestanding", "-nostdlib"]
    command.append("-fno-stack-protector")
    with tempfile.TemporaryDirectory() as folder:
        for suffix, text in (("h", files.header), ("c", source)):
            Path(folder, f"{files.interface.name}.{suffix}").write_text(text, encoding="ascii")
        command += [*flags, f"{files.interface.name}.c", "-o", outputs[0]]
        environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": folder}  # Or the weights would stay in zig's cache.
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise Error(f"zig could not build {outputs[0]}: {done.stderr.strip()[-2000:]}")
        return {name: Path(folder, name).read_bytes() for name in outputs}
