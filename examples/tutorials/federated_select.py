"""Each client fetches its own items from the server's list, and the server does not learn which."""

import numpy as np
import tensorflow as tf

import fedcomp as fc

LIST = fc.FederatedType((np.str_, [None]), fc.SERVER)
LEAFLETS = ["asthma", "diabetes", "gout", "migraine"]
REQUESTS = ["0,3", "2,2", "3,1"]

last_index = fc.tf_computation(lambda items: tf.size(items) - 1)
item_at = fc.tf_computation(lambda items, index: tf.gather(items, index))


@fc.tf_computation(np.str_)
def keys_in(request):
    return tf.reshape(tf.strings.to_number(tf.strings.split(request, ","), tf.int32), [2])


@fc.numpy_computation(np.int32)
def random_key(last):
    return fc.random.integers(last, size=1, dtype=np.int32, endpoint=True)


@fc.tf_computation(fc.SequenceType(np.str_))
def joined(items):
    return tf.strings.strip(items.reduce("", lambda text, item: text + " " + item))


@fc.federated_computation(LIST, fc.FederatedType(np.str_, fc.CLIENTS))
def requested_items(items, requests):
    keys, last = fc.federated_map(keys_in, requests), fc.federated_map(last_index, items)
    return fc.federated_map(joined, fc.federated_select(keys, last, items, item_at))


@fc.federated_computation(LIST)
def random_items(items):
    last = fc.federated_map(last_index, items)
    keys = fc.federated_map(random_key, fc.federated_broadcast(last))
    return fc.federated_map(joined, fc.federated_select(keys, last, items, item_at))


def run():
    """No argument of `random_items` tells the number of clients, so the context must."""
    return requested_items(LEAFLETS, REQUESTS), random_items(LEAFLETS)


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline(), num_clients=len(REQUESTS)):
        print("Requested: {}\nAt random: {}".format(*run()))
