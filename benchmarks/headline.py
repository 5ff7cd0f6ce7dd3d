"""Runs the comparisons that the README quotes, and renews their tables, plot and JSON."""

from __future__ import annotations

import json

from benchmarks import clear, encrypted_sum, plot, scaling
from benchmarks.measure import describe_machine
from benchmarks.pages import command_line, report

_PARTS = {"encrypted_sum": encrypted_sum, "clear": clear, "scaling": scaling}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("it takes at least 1 repeat")
    results = {"machine": describe_machine(), "repeats": options.repeats}
    for name, part in _PARTS.items():
        results[name] = part.run(options.repeats)
        report([part.table(results[name])], name, write=options.write)
    if options.write:
        plot.RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        plot.draw(results, plot.PICTURE)


if __name__ == "__main__":
    main()
