"""`rlserve.Checkpoint` in a user's own training loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlserve

SPEC = {"actions": [{"sizes": 2}]}


def network(units=2):
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(units)])


def versions(path):
    reader = tf.train.load_checkpoint(path)
    names = ["trainer_major_version", "trainer_minor_version", "trainer_patch_version", "model_format_version"]
    return [reader.get_tensor(f"{name}/.ATTRIBUTES/VARIABLE_VALUE") for name in names]


def test_it_works_with_a_checkpoint_manager_and_an_optimiser(tmp_path):
    def build():
        model, optimizer = network(), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
        checkpoint = rlserve.Checkpoint(trainer="mine", version="1.2.3.dev4", model=model, optimizer=optimizer)
        manager = tf.train.CheckpointManager(checkpoint, tmp_path, max_to_keep=2)
        checkpoint.restore(manager.latest_checkpoint)
        return model, manager

    saved, manager = build()
    assert versions(manager.save()) == [1, 2, 3, 1]
    restored, manager = build()
    np.testing.assert_array_equal(restored.get_weights()[0], saved.get_weights()[0])
    assert manager.save().endswith("ckpt-2")


def test_another_release_warns_and_exports_as_the_old_one_until_it_saves(tmp_path):
    old = rlserve.Checkpoint(trainer="mine", version="2.1.0", model=network()).save(tmp_path / "old")
    model = network()
    checkpoint = rlserve.Checkpoint(trainer="mine", version="3.0", model=model)

    def exported():
        manifest = rlserve.load(rlserve.export(model, tmp_path / "p.onnx", SPEC, checkpoint=checkpoint)).manifest
        return manifest["source"]["trainer"], manifest["trainer_version"]

    with pytest.warns(rlserve.VersionWarning, match=r"written by mine 2\.1\.0, but this is mine 3\.0\.0"):
        checkpoint.restore(old).assert_consumed()
    assert exported() == ("mine", "2.1.0")
    assert versions(checkpoint.save(tmp_path / "new")) == [3, 0, 0, 1]
    assert exported() == ("mine", "3.0.0")


def test_a_plain_tensorflow_checkpoint_has_an_unknown_version(tmp_path):
    path, variable = tf.train.Checkpoint(x=tf.Variable(5.0)).save(tmp_path / "plain"), tf.Variable(0.0)
    with pytest.warns(rlserve.VersionWarning, match=r"unknown 0\.0\.0"):
        rlserve.Checkpoint(trainer="mine", version="1.0.0", x=variable).restore(path)
    assert variable.numpy() == 5


@pytest.mark.parametrize(
    ("name", "units", "message"),
    [("model", 5, r"variable model/\S+ is float32 \(4, 5\)"), ("modle", 2, "no value for the variable modle/")],
)
def test_weights_that_do_not_fit_are_named_and_nothing_is_restored(tmp_path, name, units, message):
    path, model = rlserve.Checkpoint(trainer="mine", model=network()).save(tmp_path / "a"), network(units)
    before = model.get_weights()[0].copy()
    with pytest.raises(rlserve.IncompatibleModelError, match=message):
        rlserve.Checkpoint(trainer="mine", **{name: model}).restore(path)
    np.testing.assert_array_equal(model.get_weights()[0], before)


def test_export_cannot_guess_the_network_behind_a_users_checkpoint(tmp_path):
    path = rlserve.Checkpoint(trainer="mine", model=network()).save(tmp_path / "a")
    with pytest.raises(rlserve.InputError, match="does not describe its network"):
        rlserve.export(path, tmp_path / "p.onnx")


def test_weights_that_keras_would_silently_drop_are_refused(tmp_path):
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(2)

        def call(self, x):
            return self.head(x)

    built, shorter = Lazy(), keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)])
    built(np.zeros((1, 3)))
    for saved, live in ((built, Lazy()), (network(), shorter)):
        path = rlserve.Checkpoint(trainer="mine", model=saved).save(tmp_path / "a")
        with pytest.raises(rlserve.IncompatibleModelError, match="which the model lacks"):
            rlserve.Checkpoint(trainer="mine", model=live).restore(path)
    with pytest.raises(rlserve.InputError, match="has not been built"):
        rlserve.export(Lazy(), tmp_path / "p.onnx", SPEC | {"observations": [{"shape": 3}]})


def test_a_bare_model_restores_from_a_compiled_one(tmp_path):
    trained, bare = network(), network()
    trained.compile("adam", "mse", metrics=["mae"], jit_compile=False)
    trained.train_on_batch(np.ones((2, 3)), np.ones((2, 2)))
    path = rlserve.Checkpoint(trainer="mine", model=trained).save(tmp_path / "a")
    rlserve.Checkpoint(trainer="mine", model=bare).restore(path).expect_partial()
    np.testing.assert_array_equal(bare.get_weights()[0], trained.get_weights()[0])
