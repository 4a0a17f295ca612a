"""Builds the native engine's C extension, where it can be built. All else is in pyproject.toml."""

import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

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

# The C needs GNU vector types and POSIX threads, and the stable ABI, which a free-threaded Python lacks.
IS_WINDOWS = sysconfig.get_platform().startswith(("win", "mingw"))
CAN_BUILD = not IS_WINDOWS and not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildExtension(build_ext):
    def run(self):
        # In an editable install, a failed build would leave an earlier one to run beside newer Python code.
        if self.inplace:
            Path(self.get_ext_fullpath(CORE.name)).unlink(missing_ok=True)
        super().run()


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
