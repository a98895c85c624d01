"""Trains the digits network with `fit` on Horovod ranks.

horovodrun -np 2 python examples/horovod_fit.py
"""

import argparse
import os

import digits
import horovod.tensorflow.keras as hvd
import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--images", type=int, default=1440, help="how many to train on")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--warmup", type=int, default=0, help="epochs over which the rate rises")
parser.add_argument("--checkpoint", help="a .keras file to write after each epoch")
parser.add_argument("--save", help="a .weights.h5 file to write")
arguments = parser.parse_args()

os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1")  # milliseconds; every collective waits for it
hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

train, test = digits.load()
# `fit` needs the same number of batches on every rank.
share = arguments.images // hvd.size()
data = tf.data.Dataset.from_tensor_slices(train).shard(hvd.size(), hvd.rank()).take(share)
validation = tf.data.Dataset.from_tensor_slices(test).shard(hvd.size(), hvd.rank())

model = digits.network(seed=hvd.rank())
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.05, momentum=0.9))
loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss, metrics=["accuracy"])

callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(0.05, warmup_epochs=arguments.warmup),
]
if hvd.rank() == 0 and arguments.checkpoint:
    callbacks.append(tf.keras.callbacks.ModelCheckpoint(arguments.checkpoint))
model.fit(
    data.batch(8),
    validation_data=validation.batch(512),
    epochs=arguments.epochs,
    callbacks=callbacks,
    shuffle=False,
    verbose=2 if hvd.rank() == 0 else 0,
)

if hvd.rank() == 0:
    print(f"Test accuracy: {model.evaluate(*test, batch_size=512, verbose=0)[1]:.3f}")
    if arguments.save:
        model.save_weights(arguments.save)
