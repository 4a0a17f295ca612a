"""Keras and TensorFlow Lite files, against the model that they were saved from."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlserve

pytestmark = pytest.mark.slow

OBS = np.random.default_rng(0).normal(size=(20, 4)).astype("f")


def actor_critic():
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    hidden = keras.layers.Dense(16, "tanh")(x)
    return keras.Model(x, [keras.layers.Dense(3)(hidden), keras.layers.Dense(1)(hidden)])


def test_a_keras_file_with_a_list_of_outputs_is_exported(cli, tmp_path, record_property):
    model, path, spec = actor_critic(), tmp_path / "m.keras", tmp_path / "spec.toml"
    model.save(path)
    spec.write_text(
        'extras = ["value"]\nextra_sources = { value = "output_1" }\n'
        'actions = [{ source = "output_0", distribution = "deterministic" }]'
    )
    assert "Pass it to `rlserve export`" in cli("adopt", path, "-o", tmp_path / "p.onnx").err
    assert cli("export", path, "-o", tmp_path / "p.onnx", "--spec", spec).status == 0
    decision, (actions, values) = rlserve.load(tmp_path / "p.onnx").group(20, extras=["value"]).act(OBS), model(OBS)
    record_property("worst", float(np.abs(decision.action - actions).max()))
    np.testing.assert_allclose(decision.action, actions, atol=1e-5)
    np.testing.assert_allclose(decision.extras["value"], values[:, 0], atol=1e-5)


def test_the_code_in_a_keras_file_is_not_run(tmp_path):
    mark = str(tmp_path / "mark")
    layer = keras.layers.Lambda(lambda x, mark=mark: open(mark, "w").close() or x, output_shape=(4,))  # noqa: PTH123
    keras.Sequential([keras.Input((4,)), layer]).save(tmp_path / "m.keras")
    (tmp_path / "mark").unlink(missing_ok=True)
    with pytest.raises(rlserve.InvalidModelError, match="without running code"):
        rlserve.export(tmp_path / "m.keras", tmp_path / "p.onnx", {"actions": [{"sizes": 4}]})
    assert not (tmp_path / "mark").exists()


def test_a_tflite_file_acts_as_its_keras_model_does(adopt, record_property):
    model = actor_critic()
    actor = keras.Model(model.input, model.output[0])
    data = tf.lite.TFLiteConverter.from_keras_model(actor).convert()
    ours = adopt(data, {"actions": [{"distribution": "deterministic"}]})[0].group(20).act(OBS).action
    record_property("worst", float(np.abs(ours - actor(OBS)).max()))
    np.testing.assert_allclose(ours, actor(OBS), atol=1e-5)
    with pytest.raises(rlserve.InvalidModelError, match="TensorFlow Lite cannot load"):
        adopt(data[:100])


@pytest.mark.parametrize("calibrated", [False, True], ids=["weights", "weights and activations"])
def test_a_quantised_tflite_file_is_held_to_its_own_precision(calibrated, adopt, record_property):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu"), keras.layers.Dense(3)]
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Sequential([keras.Input((4,)), *layers]))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = (lambda: ([row[None]] for row in OBS)) if calibrated else None
    policy, adoption = adopt(data := converter.convert(), {"actions": [{"distribution": "deterministic"}]})
    run = tf.lite.Interpreter(model_content=data).get_signature_runner()
    (theirs,) = run(**dict.fromkeys(run.get_input_details(), OBS)).values()
    record_property(
        "worst", gap := float(np.abs(policy.group(20).act(OBS).action - theirs).max() / np.abs(theirs).max())
    )
    assert (gap < 4 / 127, "It is quantised" in " ".join(adoption.changes)) == (True, True)


def test_a_saved_model_with_no_signature_is_not_sent_to_a_spec(adopt, tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path / "agent"))
    with pytest.raises(rlserve.InvalidModelError, match=r"no signature, .* no spec can help"):
        adopt(tmp_path / "agent")
