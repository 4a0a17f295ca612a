"""CUDA without a card. rlserve's own code, NVIDIA's bindings and NVRTC all run as they are, over a stand-in driver.

When that driver is given a cubin, it runs the cubin's source, built by g++. So this shows that the source and the
launches are right. It cannot show speed, a fault of NVIDIA's compiler, or how a real driver behaves.

    python -m tests.cuda.shim rlserve bench FILE --device cuda
"""

import ctypes
import functools
import hashlib
import os
import platform
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
BUILT = HERE.parents[2] / "build/cuda-shim"
SANITIZERS = {"address": "address,undefined,float-cast-overflow", "thread": "thread"}

_sources = {}


def compiled(file, *flags, text=""):
    """A shared library, kept under build/ for the next run. `text` goes to the compiler's standard input."""
    key = repr((flags, text, [each.read_bytes() for each in sorted(HERE.glob("*.[ch]*"))], file))
    out = BUILT / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not out.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial = out.with_suffix(f".{os.getpid()}-{id(key)}")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, HERE / file, "-o", partial]
        # A sanitizer that is preloaded for the kernels has no business in the compiler.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(command, input=text, text=True, check=True, env=environment)
        partial.replace(out)
    return out


def driver(*flags):
    return compiled("driver.cpp", "-O1", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1,--default-symver", *flags)


def kernel(source):
    """SHIM_SANITIZER names one of `SANITIZERS`, whose library must be preloaded."""
    names = " ".join(f"X({name})" for name in re.findall(r"(\w+)\(const Call call\)", source))
    flags = ["-O1", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden"]
    flags += ["-mfma"] * (platform.machine() == "x86_64")
    if sanitizer := os.environ.get("SHIM_SANITIZER"):
        flags += [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all", "-g1"]
    return compiled("kernel.cpp", *flags, '-DSOURCE="/dev/stdin"', f"-DKERNELS(X)={names}", text=source)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _find_module(address):
    """The bindings pass the address of the very bytes that rlserve gave them."""
    return ctypes.CDLL(str(kernel(_sources[address][1])))._handle


@functools.cache
def install(library=None):
    """From now on, this process has the shim's cards. It cannot be undone."""
    ctypes.CDLL(str(library or driver())).shim_find_modules_with(_find_module)
    os.environ["XDG_CACHE_HOME"] = os.environ.get("SHIM_CACHE", str(BUILT))

    from rlserve_runtime.engines.gpu.fused import nvrtc

    cached_cubin = nvrtc.cached_cubin

    def noting_its_source(source, arch):
        cubin = cached_cubin(source, arch)
        _sources[ctypes.cast(cubin, ctypes.c_void_p).value] = cubin, source
        return cubin

    nvrtc.cached_cubin = noting_its_source


def take_calls(log):
    """The `(name, size, stream)` of each call since the last time. A launch's size is its number of blocks."""
    lines = log.read_text().splitlines() if log.exists() else []
    log.write_text("")
    return [(name, int(size), int(stream)) for name, size, stream in map(str.split, lines)]
