"""An encrypted sum of float32 in [-1, 1], beside TenSEAL and Flower's SecAgg+.

Run `python -m benchmarks.encrypted_sum`. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse

from benchmarks.measure import describe_machine, in_new_process, medians, peer_python

TENSEAL, FLOWER = "TenSEAL, CKKS", "Flower, SecAgg+"
COLD_22, COLD_16, AHEAD_22 = "fedcomp, 22 bits", "fedcomp, 16 bits", "fedcomp, 22 bits, zeros ahead"
PEER_OF = {COLD_22: TENSEAL, COLD_16: TENSEAL, AHEAD_22: FLOWER}


def run(repeats: int, clients: int = 8, values: int = 1_000_000) -> dict[str, dict[str, float]]:
    def peer(name: str) -> dict[str, float]:
        module = f"benchmarks.peers.{name}_sum"
        return in_new_process(module, clients, values, launcher=[peer_python(name)])

    def ours(bits: int, mode: str) -> dict[str, float]:
        return in_new_process("benchmarks.cases.encrypted", clients, values, bits, mode)

    # In turns, so that a change in the machine's load falls on every side.
    turns = [
        {
            TENSEAL: peer("tenseal"),
            COLD_22: ours(22, "cold"),
            COLD_16: ours(16, "cold"),
            FLOWER: peer("flower"),
            AHEAD_22: ours(22, "ahead"),
        }
        for _ in range(repeats)
    ]
    return {name: medians([turn[name] for turn in turns]) for name in turns[0]}


def table(results: dict[str, dict[str, float]]) -> str:
    lines = [
        "| Set-up | CPU, s | Wall, s | Bytes a value | Largest error | Peer's CPU, wall ÷ ours |",
        "| --- " * 6 + "|",
    ]
    for name, own in results.items():
        peer = results[PEER_OF[name]] if name in PEER_OF else None
        ratios = ", ".join(f"{peer[key] / own[key]:.2f}" for key in ("cpu", "wall")) if peer else ""
        lines.append(
            f"| {name} | {own['cpu']:.2f} | {own['wall']:.2f} | {own['bytes']:.1f} "
            f"| {own['error']:.0e} | {ratios} |"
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
