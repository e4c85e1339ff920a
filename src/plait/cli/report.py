"""`plait report`: draw runs on one HTML page."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder; several are overlaid")
    parser.add_argument(
        "--output", type=Path, default=Path("report.html"), metavar="FILE", help="the page (default: report.html)"
    )


def run(args: argparse.Namespace) -> int:
    from plait.report.page import write_report

    write_report(args.runs, args.output)
    print(f"wrote {args.output}")
    return 0
