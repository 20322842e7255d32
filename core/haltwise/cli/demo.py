"""Train three classifiers, a transcriber and a detector on data made here, and time their halting."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from haltwise.cli.arguments import add_json
from haltwise.cli.output import print_json, print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="default: runs/demo, or runs/demo-2 and so on if that is taken")
    add_json(parser)


def run(arguments: Namespace) -> None:
    from haltwise.demo.tour import REPORT, run_demo

    folder, reports = run_demo(arguments.out and Path(arguments.out), arguments.device, arguments.plugin)
    if arguments.json:
        print_json({"out": str(folder), "report": str(folder / REPORT), "models": reports})
        return
    rows = [
        [
            name if row["name"] == "adaptive" else "",
            report["metric"] if row["name"] == "adaptive" else "",
            row["name"],
            f"{row['metrics'][report['metric']]:.3f}",
            f"{row['mean_steps']:.2f}",
            f"{1000 * row['seconds'] / report['examples']:.3f}",
            f"{row['speedup']:.2f}x",
        ]
        for name, report in reports.items()
        for row in report["rows"]
    ]
    print("\nOn test data. `fixed` is the shallowest fixed depth that kept the quality on validation.\n")
    print_table(["model", "metric", "depth", "quality", "steps", "ms an input", "speed-up"], rows, text_columns=3)
    print()
    for name, report in reports.items():
        print(f"{name}: {report['verdict']}")
    print(f"\nThe models and their data are in {folder}. Open {folder / REPORT} to see where their steps go.")
