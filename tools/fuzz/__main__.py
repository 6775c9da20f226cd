"""`python -m tools.fuzz [TARGET...]`. It exits with 1 if an input crashed, hung or raised what is no refusal."""

import argparse
import sys

from tools.fuzz import TARGETS, fuzz


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=float, default=600, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="that of the first input")
    parser.add_argument("--count", type=int, default=10**12, help="the most inputs for each target")
    options = parser.parse_args()
    for unknown in set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown!r}: choose from {', '.join(TARGETS)}")
    has_failed = False
    for target in options.targets or TARGETS:
        count, findings = fuzz(target, range(options.seed, options.seed + options.count), options.seconds)
        print(f"{target}: {count} inputs, {len(findings)} findings", flush=True)
        for seed in findings:
            print(f"  again: python -m tools.fuzz {target} --seed {seed} --count 1", flush=True)
        has_failed |= bool(findings)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
