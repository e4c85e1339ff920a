"""Writes flags.md from the settings. A test checks that the page is current."""

from pathlib import Path

from plait.cli.flags import describe_default, flag_form, sections
from plait.config.base import flag_of
from plait.config.train import TrainConfig

PAGE = Path(__file__).with_name("flags.md")
INTRODUCTION = """\
# Flags of `plait train`

<!-- Written by `python docs/make_flags.py`. Edit the settings' docstrings, not this page. -->

`plait train [CONFIG.yaml] FLAGS`. Every flag is also a YAML key, and flags win. Underscores work as dashes do.
A switch is turned off by `--no-` before its name, or by `false` in YAML. For other commands see `--help`.
A YAML file is refused if it gives a setting twice in any spelling, is over 16 MiB, or has aliases that add over 1 MiB.
"""


def flag_usage(name, field) -> str:
    form = flag_form(field)
    return " ".join([flag_of(name), form.get("metavar", ""), "..." * ("nargs" in form)]).strip()


def page() -> str:
    lines = [INTRODUCTION]
    for title, fields in sections(TrainConfig).items():
        lines += [f"## {title}\n", "| Flag | Default | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            default = "required" if field.is_required() else describe_default(field)
            cells = (f"`{flag_usage(name, field)}`", default, " ".join(field.description.split()))
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
