import json

from tests.processes import output_of


def test_a_mutant_is_refused_or_valid_and_loading_it_runs_nothing():
    outcomes = json.loads(output_of("-m", "tests.wire.mutate", 1, 1200, timeout=300))
    assert outcomes["change_bytes: refused early"] > 100
    assert "change_bytes: valid" not in outcomes
    # Or else the mutants would say nothing about the readers.
    assert outcomes["change_behind_checksum: refused by a reader"] > 10
    assert outcomes["change_messages: refused by a reader"] > 250
    assert outcomes["change_messages: valid"] > 50
