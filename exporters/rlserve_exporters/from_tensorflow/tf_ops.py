"""TensorFlow's functions for the ops that processing is written in."""

import tensorflow as tf

from rlserve_exporters.description.ops import ArrayOps

TENSORFLOW = ArrayOps(
    {
        "Add": tf.add,
        "Sub": tf.subtract,
        "Mul": tf.multiply,
        "Div": tf.truediv,
        "Max": tf.maximum,
        "Min": tf.minimum,
        "Clip": tf.clip_by_value,
        "Log": tf.math.log,
        "Exp": tf.exp,
        "Sqrt": tf.sqrt,
        "Sin": tf.sin,
        "Cos": tf.cos,
        "Greater": tf.greater,
        "Where": tf.where,
        "ReduceSum": tf.reduce_sum,
        "Gather": lambda tensor, columns: tf.gather(tensor, columns, axis=tensor.shape.rank - 1),
        "Reshape": tf.reshape,
        "Concat": tf.concat,
        "Cast": tf.cast,
        "Constant": tf.constant,
    }
)
