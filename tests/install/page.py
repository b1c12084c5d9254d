"""Writes the table of changes into docs/process.md. Run it as `python tests/install/page.py`."""

from pathlib import Path

from lazyxla._install.change import MadeBy
from lazyxla._install.table import CHANGES

PAGE = Path(__file__).parents[2] / "docs" / "process.md"
FIRST_HEADING = "## At the import\n"


def table(headings, rows):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [headings, ["---"] * len(headings), *rows])


def up_to_date():
    """The page's own introduction, and then the tables as the rows now give them."""
    at_import = [(row.what, row.why) for row in CHANGES if not isinstance(row.how, MadeBy)]
    others = [(row.how.when, row.what, row.why) for row in CHANGES if isinstance(row.how, MadeBy)]
    return (
        f"{PAGE.read_text().partition(FIRST_HEADING)[0]}{FIRST_HEADING}\n{table(['change', 'why'], at_import)}\n"
        f"## At other moments\n\n{table(['when', 'change', 'why'], others)}"
    )


if __name__ == "__main__":
    PAGE.write_text(up_to_date())
