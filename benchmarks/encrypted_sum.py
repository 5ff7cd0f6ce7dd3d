"""An encrypted sum of float32 in [-1, 1], beside TenSEAL and Flower's SecAgg+.

Run `python -m benchmarks.encrypted_sum`. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse

from benchmarks.measure import describe_machine, in_new_process, medians, peer_python

TENSEAL, FLOWER = "TenSEAL, CKKS", "Flower, SecAgg+"
COLD_22, COLD_16, AHEAD_22 = "BFV, 22 bits", "BFV, 16 bits", "BFV, 22 bits, zeros ahead"
MASKS, BFV_MASKED = "Masks, 22 bits", "BFV with masks, 22 bits"
FLOOR = "Masks, in bare library calls"
# Each of our set-ups, with those that it is compared with.
BESIDE = {
    COLD_22: [TENSEAL],
    COLD_16: [TENSEAL],
    BFV_MASKED: [COLD_22],
    AHEAD_22: [FLOWER],
    MASKS: [TENSEAL, FLOWER],
    FLOOR: [TENSEAL, FLOWER],
}


def run(repeats: int, clients: int = 8, values: int = 1_000_000) -> dict[str, dict[str, float]]:
    def peer(name: str) -> dict[str, float]:
        module = f"benchmarks.peers.{name}_sum"
        return in_new_process(module, clients, values, launcher=[peer_python(name)])

    def ours(bits: int, mode: str, sums: str = "bfv", keyholders: int = 0) -> dict[str, float]:
        arguments = (clients, values, bits, mode, sums, keyholders)
        return in_new_process("benchmarks.cases.encrypted", *arguments)

    # In turns, so that a change in the machine's load falls on every side.
    turns = [
        {
            TENSEAL: peer("tenseal"),
            COLD_22: ours(22, "cold"),
            BFV_MASKED: ours(22, "cold", keyholders=3),
            COLD_16: ours(16, "cold"),
            FLOWER: peer("flower"),
            MASKS: ours(22, "cold", "masks", 3),
            FLOOR: in_new_process("benchmarks.cases.masked_floor", clients, values, 3),
            AHEAD_22: ours(22, "ahead"),
        }
        for _ in range(repeats)
    ]
    return {name: medians([turn[name] for turn in turns]) for name in turns[0]}


def table(results: dict[str, dict[str, float]]) -> str:
    lines = [
        "| Set-up | CPU, s | Wall, s | Bytes a value | Largest error | Other's CPU, wall ÷ its |",
        "| --- " * 6 + "|",
    ]
    for name, row in results.items():
        ratios = "; ".join(
            f"{other.partition(',')[0]}: "
            + ", ".join(f"{results[other][key] / row[key]:.2f}" for key in ("cpu", "wall"))
            for other in BESIDE.get(name, ())
        )
        lines.append(
            f"| {name} | {row['cpu']:.2f} | {row['wall']:.2f} | {row['bytes']:.2f} "
            f"| {row['error']:.0e} | {ratios} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--values", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not 3 <= options.clients < 1024 or options.values < 1 or options.repeats < 1:
        parser.error("it takes 3 to 1,023 clients, and at least 1 value and 1 repeat")
    print(describe_machine(), flush=True)
    print(table(run(options.repeats, options.clients, options.values)))


if __name__ == "__main__":
    main()
