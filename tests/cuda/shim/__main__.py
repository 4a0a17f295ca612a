"""Runs a module over the shim: python -m tests.cuda.shim MODULE [ARGUMENT ...]"""

import runpy
import sys

from tests.cuda import shim

shim.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
