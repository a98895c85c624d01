"""Trains the digits network with a custom loop on Horovod ranks, whose shards may be uneven.

horovodrun -np 2 python examples/horovod_loop.py
"""

import argparse
import itertools
import os

# On a CPU, oneDNN's convolutions fail on an empty batch.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import digits
import horovod.tensorflow as hvd
import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--images", type=int, default=1440, help="how many to train on")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--save", help="a .weights.h5 file to write")
arguments = parser.parse_args()

os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1")  # milliseconds; every collective waits for it
hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

train, test = digits.load()
data = tf.data.Dataset.from_tensor_slices(train).take(arguments.images)
data = data.shard(hvd.size(), hvd.rank()).batch(8)
empty = train[0][:0], train[1][:0]

model = digits.network(seed=hvd.rank())
hvd.broadcast_variables(model.weights, root_rank=0)
optimizer = tf.keras.optimizers.SGD(0.05, momentum=0.9)
optimizer.build(model.trainable_variables)


@tf.function(input_signature=[*data.element_spec, tf.TensorSpec([])])
def train_step(images: tf.Tensor, labels: tf.Tensor, total: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        logits = model(images, training=True)
        loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)) / total
    tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


for _ in range(arguments.epochs):
    # A rank that has run out of data feeds empty batches until all have.
    for images, labels in itertools.chain(data, itertools.repeat(empty)):
        total = hvd.allreduce(tf.constant(len(labels), tf.float32), op=hvd.Sum)
        if total == 0:
            break
        train_step(images, labels, total)

if hvd.rank() == 0:
    print(f"Test accuracy: {(model(test[0]).numpy().argmax(-1) == test[1]).mean():.3f}")
    if arguments.save:
        model.save_weights(arguments.save)
