"""compare_starts.py NORMAL.json RESTORED.json [--emulate]

Shows two reports of `medusa-sample-llm --json` side by side. Fails unless the second start
restored every stage and gave the tokens of the first.
"""

import json
import sys
from pathlib import Path
from typing import Any

Report = dict[str, Any]


def figures(report: Report) -> dict[str, str]:
    rows = {"load weights": f"{report['weights_seconds']:.3f} s"}
    for stage in report["stages"]:
        rows[stage["name"]] = f"{'restored' if stage['restored'] else 'ran'}, {stage['seconds']:.3f} s"
    rows["ready after"] = f"{report['startup_seconds']:.3f} s"
    rows["first token after"] = f"{report['startup_seconds'] + report['first_token_seconds']:.3f} s"
    rows["tokens a second"] = f"{report['tokens_per_second']:.1f}"
    return rows


def main() -> None:
    normal, restored = (json.loads(Path(path).read_text(encoding="utf-8")) for path in sys.argv[1:3])
    if "--emulate" in sys.argv[3:]:
        print("\nEmulated on the CPU: these times say nothing about a GPU.\n")
    else:
        print(f"\nMeasured on {normal['device']}.\n")
    print(f"{'':18}{'normal start':>20}{'restored start':>22}")
    for name, value in figures(normal).items():
        print(f"{name:18}{value:>20}{figures(restored)[name]:>22}")
    print()
    for name, report in (("normal:  ", normal), ("restored:", restored)):
        for completion in report["completions"]:
            print(name, completion["text"])
    print(flush=True)

    if not all(stage["restored"] for stage in restored["stages"]) or restored["captured_late"]:
        sys.exit("error: the second start did not restore everything")
    if normal["completions"] != restored["completions"]:
        sys.exit("error: the two starts gave different tokens")
    count = sum(len(completion["tokens"]) for completion in normal["completions"])
    print(f"Both starts gave the same {count} tokens.")


if __name__ == "__main__":
    main()
