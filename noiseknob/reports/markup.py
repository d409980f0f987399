"""Writes a table as LaTeX or Markdown, with the headings that a paper would use."""

import re
from collections import Counter
from collections.abc import Callable

from tabulate import LATEX_ESCAPE_RULES, tabulate

from noiseknob.analysis.verdicts import BEST, CHOSEN
from noiseknob.reports.tables import MARKS, TextTable

# The usual names of keys and metrics. Any other is its last part, capitalised and without underscores.
_NAMES = {
    **{name: name.upper() for name in ("pq", "sq", "rq", "kid", "fd", "ece", "tp", "fp", "fn")},
    **{"lam": "λ", "eta": "η", "haze": "Haze β", "eps_scale": "ε scale", "tsr_k": "TSR k", "apply": "Reading"},
    **{"t_min": "First t", "t_max": "Last t", "lora": "LoRA", "dtype": "Number format"},
    **{"mask_th": "Mask threshold", "count_th": "Area threshold", "overlap_th": "Overlap threshold"},
    **{"vote_th": "Vote threshold", "miou": "mIoU", "boundary_iou": "Boundary IoU", "pooled_iou": "Pooled IoU"},
    **{"pooled_dice": "Pooled Dice", "abs_rel": "AbsRel", "delta1": "δ₁", "vqascore": "VQAScore", "name": "Schedule"},
}
_LATEX_SYMBOLS = {"λ": "lambda", "η": "eta", "β": "beta", "ε": "epsilon", "δ": "delta", "Δ": "Delta", "↓": "downarrow"}
_LATEX_RULES = LATEX_ESCAPE_RULES | {"|": r"\textbar{}", "₁": "$_1$"}
_LATEX_RULES |= {symbol: f"$\\{command}$" for symbol, command in _LATEX_SYMBOLS.items()}


def _name(key: str) -> str:
    last = key.rpartition(".")[2]
    return _NAMES.get(last) or last[:1].upper() + last[1:].replace("_", " ")


def _title(heading: str, previous: str, table: TextTable) -> str:
    """Return a column's heading for a paper, given the heading of the column before it."""
    prefix, _, rest = heading.partition(" ")
    if prefix in ("delta", "published") and rest:
        return f"{'Δ' if prefix == 'delta' else 'Published'} {rest if '=' in rest else _name(rest)}"
    if rest == "interval":
        return "95% CI" if previous == prefix else f"{_name(prefix)}, 95% CI"
    if any(metric.name == heading and not metric.higher_is_better for metric in table.metrics):
        return f"{_name(heading)} ↓"
    return heading if "=" in heading else _name(heading)


def _titles(table: TextTable) -> dict[str, str]:
    """Return each heading's title. Keys that would share a title get their group's name in front."""
    headings = [heading for heading in table.headings if heading != MARKS]
    titles = {
        heading: _title(heading, before, table) for heading, before in zip(headings, ["", *headings], strict=False)
    }
    uses = Counter(titles.values())
    return {
        heading: f"{_name(heading.partition('.')[0])} {title.lower()}" if uses[title] > 1 and "." in heading else title
        for heading, title in titles.items()
    }


def _caption(table: TextTable) -> str:
    """Return the caption, with what bold means if any row is a winner."""
    marks = {row.get(MARKS) for row in table.cells} - {None, ""}
    if marks == {CHOSEN}:
        return f"{table.caption}. The bold setting was chosen on separate items."
    among = "" if marks == {BEST} else " among the rows that share its baseline"
    bold = f" Bold marks the best score{among}, if its gain is significant." if marks else ""
    return f"{table.caption}.{bold}"


def _rows(table: TextTable, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return the escaped titles, and then each row's cells. One cell of a winner is put into the `%` format `bold`.

    That is its first metric, or else the difference in it, or else its first cell.
    """
    titles = _titles(table)
    deciding = [name for metric in table.metrics[:1] for name in (metric.name, f"delta {metric.name}")]
    in_bold = next(heading for heading in [*deciding, *titles] if heading in titles)

    def cell(row: dict[str, str], heading: str) -> str:
        text = escape(row.get(heading, ""))
        return bold % text if text and row.get(MARKS) and heading == in_bold else text

    return [list(map(escape, titles.values())), *([cell(row, heading) for heading in titles] for row in table.cells)]


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    text = "".join(_LATEX_RULES.get(letter, letter) for letter in " ".join(text.split()))
    text = re.sub(r"(?<![^\s\[])-(?=\d)", "$-$", text)  # A minus sign, not a hyphen.
    return f"{{}}{text}" if text.startswith(("[", "*")) else text  # LaTeX reads these as options of \\.


def markdown(table: TextTable) -> str:
    """Return the caption and the table as Markdown."""
    titles, *rows = _rows(table, _escape_markdown, "**%s**")
    body = tabulate(rows, titles, "pipe", disable_numparse=True, stralign="right")
    return f"{_escape_markdown(_caption(table))}\n\n{body}\n"


def latex(table: TextTable) -> str:
    """Return the table as a booktabs `tabular`, with the caption as a comment."""
    rows = _rows(table, _escape_latex, r"\textbf{%s}")
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    alignment = "l" * table.key_columns + "r" * (len(rows[0]) - table.key_columns)
    begin = [f"% {' '.join(_caption(table).split())}", rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule"]
    return "\n".join([*begin, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
