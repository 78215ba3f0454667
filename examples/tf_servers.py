"""TensorFlow with a chief, workers and a parameter server: computeai run examples/tf_servers.toml"""

import os
import sys

import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc").join()

strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    slopes, done = tf.Variable(tf.zeros(8), aggregation=tf.VariableAggregation.MEAN), tf.Variable(0)
checkpoint = tf.train.Checkpoint(slopes=slopes, done=done)
if path := os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    checkpoint.restore(path)
    print(f"resuming after epoch {int(done)}")
manager = tf.train.CheckpointManager(checkpoint, os.environ["CHECKPOINT_DIR"], max_to_keep=3)


@tf.function
def step():
    points = tf.random.normal((64, 8))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.reduce_sum(points * slopes, 1) - tf.reduce_sum(points, 1)) ** 2)
    slopes.assign_sub(0.01 * tape.gradient(loss, slopes))
    return loss


for epoch in range(int(done), int(sys.argv[1])):
    losses = [coordinator.schedule(step) for _ in range(50)]
    coordinator.join()
    done.assign(epoch + 1)
    manager.save()
    print(f"epoch {epoch} loss={losses[-1].fetch():.5f}")
print(f"final mean slope {float(tf.reduce_mean(slopes)):.2f}")
