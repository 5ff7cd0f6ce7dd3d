"""How time and memory grow with clients, values and steps. Run `python -m benchmarks.scaling`."""

from __future__ import annotations

from benchmarks.measure import describe_machine, in_new_process, medians

SIZES = ((8, 1_000_000), (80, 1_000_000), (8, 10_000_000))
STEPS = (1_000, 10_000)


def run(repeats: int) -> dict[str, list[dict[str, float]]]:
    def median_of(case: str, *arguments: object) -> dict[str, float]:
        module = f"benchmarks.cases.{case}"
        return medians([in_new_process(module, *arguments) for _ in range(repeats)])

    sums = [
        {"clients": clients, "values": values}
        | median_of("encrypted", clients, values, 22, "stream")
        for clients, values in SIZES
    ]
    return {"sums": sums, "chains": [{"steps": n} | median_of("chain", n) for n in STEPS]}


def table(results: dict[str, list[dict[str, float]]]) -> str:
    base = results["sums"][0]
    lines = [
        "| Clients | Values | CPU, s | Wall, s | Wall ÷ first row's | Bytes a value | Peak MB |",
        "| --- " * 7 + "|",
    ]
    lines += [
        f"| {row['clients']} | {row['values']:,} | {row['cpu']:.2f} | {row['wall']:.2f} "
        f"| {row['wall'] / base['wall']:.1f} | {row['bytes']:.1f} | {row['megabytes']:,.0f} |"
        for row in results["sums"]
    ]
    lines += [
        "",
        "| Chained maps | Tracing, s | First call, s | Next call, s |",
        "| --- " * 4 + "|",
    ]
    lines += [
        f"| {row['steps']:,} | {row['trace']:.2f} | {row['first']:.2f} | {row['again']:.3f} |"
        for row in results["chains"]
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(describe_machine(), flush=True)
    print(table(run(1)))
