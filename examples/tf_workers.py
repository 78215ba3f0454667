"""TensorFlow's MultiWorkerMirroredStrategy, with one worker on each node.

    computeai run --launcher tensorflow --nodes 2 examples/tf_workers.py

Keras 3's `fit` does not work with this strategy, so the loop is our own.
"""

import os
import sys

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank, epochs = int(os.environ["RANK"]), int(sys.argv[1]) if sys.argv[1:] else 20
points = tf.random.stateless_normal((256, 8), (rank, 0))
labels = tf.sin(tf.reduce_sum(points, 1, keepdims=True))
with strategy.scope():
    shapes = ((8, 32), (32, 1))
    weights = [
        tf.Variable(tf.random.stateless_normal(s, (0, 1)) / 5, aggregation=tf.VariableAggregation.MEAN) for s in shapes
    ]
done = tf.Variable(0)
checkpoint = tf.train.Checkpoint(weights=weights, done=done)
if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    checkpoint.restore(path)
    print(f"resuming after epoch {int(done)}")
# Every worker must save, and only the first one's files are wanted.
folder = os.environ["CHECKPOINT_DIR"] if rank == 0 else f"/tmp/worker-{os.environ['COMPUTEAI_JOB_ID']}-{rank}"
manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=3)


@tf.function
def step():
    def own():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.tanh(points @ weights[0]) @ weights[1] - labels) ** 2)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.05 * gradient)
        return loss

    return strategy.reduce("MEAN", strategy.run(own), None)


for epoch in range(int(done), epochs):
    losses = [step() for _ in range(50)]
    done.assign(epoch + 1)
    manager.save()
    print(f"epoch {epoch} loss={float(losses[-1]):.5f}")
total = sum(float(tf.reduce_sum(weight)) for weight in weights)
print(f"final sum {total:.5f} of {strategy.num_replicas_in_sync} replicas")
