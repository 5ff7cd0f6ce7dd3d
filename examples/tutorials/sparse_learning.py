"""Predicts a note's tags from its words. A client fetches and trains only the rows for its own
commonest words. The server is not told which it fetched, and sees only the mean update."""

import numpy as np
import tensorflow as tf

import fedcomp as fc

WORDS, TAGS, ROWS_EACH, RATE = 60, 3, 8, 2.0
MODEL = fc.TensorType(np.float32, [WORDS, TAGS])


def make_notes(client, count=24):
    """Each client uses ten words or so. A note has a tag if it has a word of that tag."""
    random = np.random.default_rng(client)
    words = np.zeros((count, WORDS), np.float32)
    np.put_along_axis(words, 6 * client + random.integers(7 + client, size=(count, 2)), 1, axis=1)
    return words, words.reshape(count, -1, TAGS).max(axis=1)


def as_dataset(words, tags):
    return tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(words), tags)).batch(8)


NOTES = [make_notes(client) for client in range(4)]
CLIENTS = [as_dataset(*notes) for notes in NOTES]
DATA = fc.SequenceType(CLIENTS[0].element_spec)


@fc.tf_computation(DATA)
def commonest_words(batches):
    """Always as many, so that their number tells nothing. A word that is unused gets no update."""

    def add_counts(counts, batch):
        return tf.tensor_scatter_nd_add(counts, batch[0].indices[:, 1:], batch[0].values)

    return tf.math.top_k(batches.reduce(tf.zeros(WORDS), add_counts), ROWS_EACH).indices


@fc.tf_computation
def train_rows(keys, rows, batches):
    def step(weights, batch):
        words, tags = batch
        # The batch again, with a column for each key, and without the words that have none.
        matches = tf.where(words.indices[:, 1:] == tf.cast(keys, tf.int64))
        indices = tf.stack([tf.gather(words.indices[:, 0], matches[:, 0]), matches[:, 1]], axis=1)
        values, shape = tf.gather(words.values, matches[:, 0]), [words.dense_shape[0], ROWS_EACH]
        kept = tf.sparse.reorder(tf.SparseTensor(indices, values, shape))
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits = tf.sparse.sparse_dense_matmul(kept, weights)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(tags, logits))
        return weights - RATE * tf.reshape(tape.gradient(loss, weights), weights.shape)

    before = tf.reshape(rows.batch(ROWS_EACH).get_single_element(), [ROWS_EACH, TAGS])
    # An upload of only these rows would show which they are, so the update is made dense.
    return tf.scatter_nd(keys[:, None], batches.reduce(before, step) - before, MODEL.shape)


@fc.federated_computation(fc.FederatedType(MODEL, fc.SERVER), fc.FederatedType(DATA, fc.CLIENTS))
def one_round(model, data):
    keys = fc.federated_map(commonest_words, data)
    row_at = fc.numpy_computation(lambda model, key: model[key])
    rows = fc.federated_select(keys, fc.federated_value(WORDS - 1, fc.SERVER), model, row_at)
    update = fc.federated_mean(fc.federated_map(train_rows, (keys, rows, data)))
    return fc.federated_map(fc.numpy_computation(lambda a, b: a + b), (model, update))


def run(rounds=5):
    model = np.zeros(MODEL.shape, np.float32)
    for _ in range(rounds):
        model = one_round(model, CLIENTS)
    return model


def accuracy(model):
    return np.mean([((words @ model > 0) == tags).mean() for words, tags in NOTES])


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        print(f"Tags that are right: {accuracy(run()):.0%}")
