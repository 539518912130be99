"""`python -m benchmarks [SUITE...]` prints Markdown tables. Run it on an otherwise idle machine."""

import subprocess
import sys

SUITES = ["ratios", "baseline", "agents", "commands", "scale", "memory", "wide"]

if __name__ == "__main__":
    if unknown_suites := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"unknown suite {unknown_suites.pop()!r}; choose from {', '.join(SUITES)}")
    for name in sys.argv[1:] or SUITES:
        print(f"\n## {name}\n", flush=True)
        # A worker's peak memory starts from that of its parent, so suites share no process.
        code = f"from benchmarks.{name} import main; main()"
        subprocess.run([sys.executable, "-c", code], check=True)
