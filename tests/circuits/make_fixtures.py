"""Writes the fixtures of version 1: python -m tests.circuits.make_fixtures

Their keys protect nothing. Once a version is released, its fixtures must never be written again.
"""

from pathlib import Path

import fedcomp as fc
from examples import alarm, hidden_histogram, hidden_threshold, regulator, vote

FIXTURES = Path(__file__).with_name("fixtures")
# Each example's computation, its clients' arguments, the server's, and the result.
CALLS = {
    hidden_histogram: ("histogram", {"ages": [17, 34, 65]}, {"edges": [0, 18, 66, 127]}, [1, 2, 0]),
    hidden_threshold: ("count_over", {"temperatures": [68, 71.5, 75]}, {"threshold": 70.0}, 2),
    alarm: ("alarm", {"readings": [12, 55, 41]}, {"threshold": 40, "k": 2}, True),
    vote: ("winner", {"choices": [2, 1, 2]}, {}, 2),
    regulator: (
        "count_risky",
        {"ratios": [[12, 3, 9, 1], [2, 14, 4, 8], [15, 0, 11, 2]]},
        {"score": {"weights": [3, -2, 1, -1], "cutoff": 20}},
        2,
    ),
}


def main():
    for example, (name, own, hidden, _) in CALLS.items():
        computation, [(parameter, values)] = getattr(example, name), own.items()
        with fc.circuits.Server.create(computation, example.policy, max_clients=5) as server:
            keys = fc.circuits.generate_keys(server.client_specs)
            server.save(FIXTURES / f"{name}.zip")
            server.load_keys(keys.evaluation)
            # Only a circuit with no bootstraps has evaluation keys small enough to commit.
            if example is hidden_histogram:
                server.save(FIXTURES / f"{name}.zip")
            with fc.circuits.Client(server.client_specs, keys.secret) as client:
                uploads = [client.encrypt(**{parameter: value}) for value in values]
            (FIXTURES / f"{name}.secret").write_bytes(keys.secret)
            (FIXTURES / f"{name}.result").write_bytes(server.run(uploads, **hidden))


if __name__ == "__main__":
    main()
