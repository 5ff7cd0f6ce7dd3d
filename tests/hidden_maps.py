"""Hidden maps as people write them, with made-up data, for every kind of context."""

from typing import Any, NamedTuple

import numpy as np

import fedcomp as fc
from tests.programs import at_clients, at_server


class HiddenMap(NamedTuple):
    """`own` and `hidden` give each field's dtype, shape and bounds."""

    function: Any
    own: dict
    hidden: dict
    decorator: Any = fc.numpy_computation
    aggregate: Any = fc.federated_sum

    def computation(self):
        local = self.decorator(lambda own, hidden: self.function(**_fields(own), **_fields(hidden)))

        def run(own, hidden):
            return self.aggregate(fc.federated_map(local, (own, fc.federated_broadcast(hidden))))

        own, hidden = ({k: fc.TensorType(*v[:2]) for k, v in side.items()} for side in self[1:3])
        return fc.federated_computation(run, at_clients(own), at_server(hidden))

    def policy(self, **options):
        sides = {"own": self.own, "hidden": self.hidden}
        bounds = {(s, k): v[2] for s, side in sides.items() for k, v in side.items() if v[2]}
        return fc.Encryption(hide_from_clients=["hidden"], bounds=bounds, **options)

    def data(self, rows=(40, 1, 13), seed=0):
        generator = np.random.default_rng(seed)

        def draw(dtype, shape, bounds, count=None):
            bounds = bounds or fc.Bounds(-5, 5)
            shape = [count if size is None else size for size in shape]
            return bounds.apply(generator.uniform(bounds.low, bounds.high, shape).astype(dtype))

        clients = [{k: draw(*v, count) for k, v in self.own.items()} for count in rows]
        hidden = {name: draw(*each) for name, each in self.hidden.items()}
        return clients, {k: np.sort(v) if k == "edges" else v for k, v in hidden.items()}

    def expected(self, clients, hidden):
        """By NumPy alone, on the clients one by one."""
        results = [self.function(**own, **hidden) for own in clients]
        return np.sum(results, 0) if self.aggregate is fc.federated_sum else np.mean(results, 0)


def _fields(value):
    return dict(value) if isinstance(value, dict) else value._asdict()


AGES = (np.int32, [None], fc.Bounds(0, 127))
AGE = (np.int32, [], fc.Bounds(0, 127))
EIGHTHS = fc.Bounds(-16, 16, step=1 / 8)
FEATURES = {"x": (np.float64, [None, 5], EIGHTHS), "y": (np.float64, [None], EIGHTHS)}
MODEL = {"w": (np.float64, [5], fc.Bounds(-4, 4, step=2**-8)), "b": (np.float64, [], EIGHTHS)}

# Each is exact in NumPy too.
COMMON = {
    "histogram": HiddenMap(
        lambda age, edges: np.histogram(age, edges)[0],
        {"age": AGES},
        {"edges": (np.int32, [6], fc.Bounds(0, 127))},
    ),
    "codes": HiddenMap(
        lambda code, wanted: np.sum(np.isin(code, wanted)),
        {"code": (np.int32, [None], fc.Bounds(1000, 1049))},
        {"wanted": (np.int32, [12], fc.Bounds(1000, 1049))},
    ),
    "squared_error": HiddenMap(lambda x, y, w, b: np.sum((x @ w + b - y) ** 2), FEATURES, MODEL),
    "gradient": HiddenMap(lambda x, y, w, b: 2 * x.T @ (x @ w + b - y), FEATURES, MODEL),
}
