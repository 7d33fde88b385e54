"""What a run shows in the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text


class Display:
    """Results go to standard output, and progress to standard error."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def progress(self, steps: range, label: str) -> Iterable[int]:
        console = Console(stderr=True)
        return track(steps, label.replace("[", r"\["), console=console, disable=self.quiet)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        table = Table(box=None)
        for position, name in enumerate(header):
            table.add_column(Text(name), justify="right" if position else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(f"{x:.1f}" if isinstance(x, float) else str(x)) for x in row))
        self.say(title)
        self.console.print(table)
