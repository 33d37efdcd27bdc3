"""Train from a tf.data pipeline that parses TFRecord files, here made from the Fashion-MNIST sample.

pip install ".[tensorflow]"
python examples/tf_data.py
"""

import argparse
import tempfile

import optax
import tensorflow as tf
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory, FashionMNIST
from jflaxit.trainer import ClassificationTrainer


class RecordTrainer(ClassificationTrainer):
    def compute_loss(self):
        loss = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


def write_records(path, split):
    with tf.io.TFRecordWriter(path) as writer:
        for image, label in zip(split.images, split.labels, strict=True):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(image.tobytes())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    return path


def parse(record):
    fields = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    example = tf.io.parse_single_example(record, fields)
    pixels = tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), [28 * 28])
    return tf.cast(pixels, tf.float32) / 127.5 - 1, example["label"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--logdir", default="log/tf_data")
    args = parser.parse_args(argv)

    rngs = nnx.Rngs(0)
    net = Model(nnx.Sequential(nnx.Linear(28 * 28, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 10, rngs=rngs)))
    opt = Optimizer(net.parameters(), "Adam", lr=1e-3)
    sample = FashionMNIST(sample=True)
    with tempfile.TemporaryDirectory() as folder:
        # The pipelines neither shuffle nor batch. The loader does both, so a run can resume exactly.
        train = tf.data.TFRecordDataset(write_records(f"{folder}/train", sample.dataset_train)).map(parse)
        valid = tf.data.TFRecordDataset(write_records(f"{folder}/valid", sample.dataset_valid)).map(parse)
        data = DataLoadersFactory.from_datasets(train, valid, class_names=sample.class_names)
        return RecordTrainer(args.logdir, args.epochs, None, net, opt, data, 10).train()


if __name__ == "__main__":
    tf.config.set_visible_devices([], "GPU")  # Otherwise TensorFlow takes the memory that JAX needs.
    main()
