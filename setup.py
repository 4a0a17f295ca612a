"""Builds the native engine's C extension, where it can be built. All else is in pyproject.toml."""

import importlib.util
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CORE = Extension(
    "rlserve_runtime.engines.native._core",
    sorted(path.as_posix() for path in Path("runtime/rlserve_runtime/engines/native/c").glob("*.c")),
    include_dirs=["runtime/rlserve_runtime/compiler/kernels"],
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-g0",
        "-ffp-contract=off",  # Only the source's own multiply-adds are fused, so a row has the same bits in any tile.
        "-fno-math-errno",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # Without it, onnxruntime runs every policy.
)

# Every function that the C takes from Windows. `.ci/native windows` fails if one is missing.
WINDOWS_IMPORTS = {
    "ucrtbase": "_aligned_free _aligned_malloc _beginthreadex calloc free memcpy memmove memset strchr strcmp "
    "cosf powf sinf sqrtf",
    "kernel32": "CloseHandle WaitForSingleObject",
    "ntdll": "__chkstk",
}

# The C needs GNU vector types, which Visual C++ lacks, and the stable ABI, which a free-threaded Python lacks.
IS_WINDOWS = sysconfig.get_platform().startswith(("win", "mingw"))
HAS_TOOLCHAIN = not IS_WINDOWS or sysconfig.get_platform() == "win-amd64"
CAN_BUILD = HAS_TOOLCHAIN and not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildExtension(build_ext):
    def run(self):
        # In an editable install, a failed build would leave an earlier one to run beside newer Python code.
        if self.inplace:
            Path(self.get_ext_fullpath(CORE.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, extension):
        if not IS_WINDOWS:
            super().build_extension(extension)
            return
        try:
            self.build_with_zig(extension)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error  # For an optional extension, setuptools makes this a warning.

    def build_with_zig(self, extension):
        """Calls zig's clang and linker directly. `zig cc` would first spend minutes building a C runtime."""
        package = importlib.util.find_spec("ziglang")
        if package is None:
            raise CompileError("the C compiler is missing; run `pip install ziglang==0.17.1`, and install again")
        home = Path(package.origin).parent
        work, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name))
        for each in (work, target.parent):
            each.mkdir(parents=True, exist_ok=True)

        def zig(*arguments):
            subprocess.run([home / "zig.exe", *arguments], check=True)

        flags = [
            "--target=x86_64-windows-gnu",
            "-nostdinc",
            *(f"-isystem{home / 'lib' / each}" for each in ("include", "libc/include/any-windows-any")),
            *(f"-I{each}" for each in extension.include_dirs + self.include_dirs),
            "-D_UCRT",
            "-DMS_WIN64=",  # Python's headers may define it only for Visual C++. Without it, Py_ssize_t has 32 bits.
            *extension.extra_compile_args,
        ]
        parts = [work / f"{Path(source).stem}.obj" for source in extension.sources]
        for source, part in zip(extension.sources, parts, strict=True):
            zig("clang", *flags, "-c", source, "-o", part)
        for library, names in WINDOWS_IMPORTS.items():
            exports = work / f"{library}.def"
            exports.write_text("\n".join([f"LIBRARY {library}.dll", "EXPORTS", *names.split()]), encoding="ascii")
            parts.append(exports.with_suffix(".lib"))
            zig("dlltool", "-m", "i386:x86-64", "-d", exports, "-l", parts[-1])
        zig(
            "lld-link",
            "-dll",
            "-noentry",
            "-noimplib",
            "-alternatename:___chkstk_ms=__chkstk",  # MinGW's and Windows' names for the stack probe.
            *(f"-libpath:{each}" for each in self.library_dirs),
            f"-out:{target}",
            *parts,
            "python3.lib",
        )


class Wheel(bdist_wheel):
    def get_tag(self):
        """A wheel that lacks the extension says so in its name."""
        if self.distribution.have_run.get("build_ext"):
            built = self.get_finalized_command("build_ext").get_ext_fullpath(CORE.name)
            if not Path(built).exists():
                return "py3", "none", "any"
        return super().get_tag()


# setuptools packs whatever an earlier build left in its folder, deleted modules too. So each has a new one.
with tempfile.TemporaryDirectory() as folder:
    setup(
        ext_modules=[CORE] if CAN_BUILD else [],
        cmdclass={"build_ext": BuildExtension, "bdist_wheel": Wheel},
        options={"build": {"build_base": folder}, "bdist_wheel": {"py_limited_api": CAN_BUILD and "cp311"}},
    )
