"""Write SOPs as Agent Skills, to deploy them.

examples:
  sopeval export order_fulfillment --out skills
"""

import argparse
from pathlib import Path

from sopeval.core.errors import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources", nargs="+", metavar="NAME_OR_PATH", help="a built-in domain, a domain folder or an SOP file"
    )
    add(
        "--out",
        type=Path,
        default=Path("skills"),
        metavar="DIR",
        help="gets a folder for each (default: skills)",
    )


def execute(args: argparse.Namespace) -> int:
    from sopeval.domain.loader import find_folders, read_config, read_domain_sop
    from sopeval.domain.skills import as_skill, write_skill
    from sopeval.sop.parser import read_sop

    skills = []
    for source in args.sources:
        if (path := Path(source).expanduser()).is_file():
            skills.append(as_skill(read_sop(path)))
        for folder in () if path.is_file() else find_folders([source]):
            config = read_config(folder)
            skills.append(as_skill(read_domain_sop(folder, config)[1], config.description))
    for skill in skills:
        print(printable(str(write_skill(skill, args.out))))
    return 0
