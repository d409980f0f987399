"""A table of text, written for the terminal, Markdown or LaTeX. Users' text stays text in each."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

MARKS = " "  # The heading of the column that marks winners. On paper they are bold instead.
_LATEX_WORDS = {"lam": r"$\lambda$", "delta": r"$\Delta$", "miou": "mIoU"}
_LATEX_WORDS |= {name: name.upper() for name in ("pq", "sq", "rq", "kid", "fd")}


class Table(NamedTuple):
    caption: str
    cells: list[dict[str, str]]  # A dict for each row, from heading to text.
    key_columns: int  # How many leading columns name a row.

    def text(self) -> str:
        return tabulate(self.cells, "keys", disable_numparse=True, stralign="right")

    def markdown(self) -> str:
        headings = [_worded(heading, {"lam": "λ", "delta": "Δ"}, _markdown) for heading in self._headings()]
        body = tabulate(self._body(_markdown, "**%s**"), headings, "pipe", disable_numparse=True, stralign="right")
        return f"{_markdown(self._paper_caption())}:\n\n{body}\n"

    def latex(self) -> str:
        """A `tabular` for booktabs."""
        headings = [_worded(heading, _LATEX_WORDS, _latex) for heading in self._headings()]
        head, *body = (" & ".join(row) + r" \\" for row in [headings, *self._body(_latex, r"\textbf{%s}")])
        alignment = "l" * self.key_columns + "r" * (len(headings) - self.key_columns)
        begin = [f"% {' '.join(self._paper_caption().split())}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        return "\n".join([*begin, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def _headings(self) -> list[str]:
        return [heading for heading in self.cells[0] if heading != MARKS]

    def _paper_caption(self) -> str:
        marks = {row.get(MARKS) for row in self.cells} - {None, ""}
        among = "" if marks == {"* best"} else " among the rows that share its baseline"
        return f"{self.caption}; bold: best beyond chance{among}" if marks else self.caption

    def _body(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def cell(row: dict[str, str], heading: str) -> str:
            text = escape(row.get(heading, ""))
            return bold % text if text and row.get(MARKS) else text

        return [[cell(row, heading) for heading in self._headings()] for row in self.cells]


def _worded(heading: str, symbols: dict[str, str], escape: Callable[[str], str]) -> str:
    return " ".join(symbols.get(word) or escape(word) for word in heading.split())


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    rules = LATEX_ESCAPE_RULES | {"|": r"\textbar{}"}
    text = "".join(rules.get(letter, letter) for letter in " ".join(text.split()))
    text = re.sub(r"(?<![^\s\[])-(?=\d)", "$-$", text)  # A minus sign, not a hyphen.
    return f"{{}}{text}" if text.startswith(("[", "*")) else text  # After \\, these would be its options.
