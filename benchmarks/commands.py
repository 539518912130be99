"""The cost of whole commands, from start to exit."""

from benchmarks.measurement import measure_command, print_header, print_row

RUN = "run", "yamashita2009", "--strategy", "user-cf"
STUDY = "compare", "yamashita2009", "random", "popular", "user-cf", "item-cf", "item-cf+user-cf@30"


def main() -> None:
    print_header("Command", "Cost")
    print_row("`--help`", f"{measure_command('--help', repeats=5).seconds:.2f} s")
    print_row("`run yamashita2009`, warm", measure_command(*RUN, repeats=3))
    print_row("`run umeda2009-4`, warm", measure_command("run", "umeda2009-4", repeats=3))
    for seeds in 10, 40:
        # The worker counts alternate, so that load affects both equally.
        durations = [
            [measure_command(*STUDY, "--seeds", seeds, "--jobs", jobs).seconds for jobs in (1, 2)]
            for _ in range(3)
        ]
        serial, parallel = map(min, zip(*durations, strict=True))
        print_row(
            f"`compare`, {5 * seeds} runs and the report",
            f"{serial:.3g} s on one core, {parallel:.3g} s on two: {serial / parallel:.2f} times",
        )
    papers = "yamashita2009", "umeda2009"
    seconds = sum(measure_command("reproduce", paper).seconds for paper in papers)
    print_row("`reproduce`, the first two papers at 5 seeds", f"{seconds:.0f} s")
