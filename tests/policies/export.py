"""Writes this folder anew: every kind of policy that rlserve exports, and the networks that the benchmark times."""

import shutil
import tempfile

import rlserve
from benchmarks import networks
from rlserve_runtime.support.extras import prepare_tensorflow
from tests.support.policies import MODELS, stored

if __name__ == "__main__":
    prepare_tensorflow("Exporting the GPU tests' policies")
    from tests.support import kinds, models

    for name in MODELS:
        model, spec = getattr(models, name)()
        rlserve.export(model, stored(name), spec)
    for name in ("ten_classes", "wider"):  # No new kind, but the runtime's tests take them where TensorFlow is absent.
        model, spec = getattr(models, name)()
        rlserve.export(model, stored(f"others/{name}"), spec)
    for name in kinds.CASES:
        with tempfile.TemporaryDirectory() as folder:
            rlserve.export(kinds.train(name, folder), stored(name))
    for case, place in zip(networks.CASES, ("", "others/", ""), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            networks.build(case, folder)
            shutil.copy(case.policy(folder), stored(place + case.name))
