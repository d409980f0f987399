"""Reads the score in a judge's reply. Where the reply leaves doubt there is none, and the judge is asked again."""

import re

_NUMBER = r"(?P<score>-?\d++(?:[.,]\d++)?+)(?:\s*(?:/|out of)\s*(?P<top>\d++))?+"
_MARKUP = r"""[\s"'*_`]*+"""
_MENTION = re.compile(
    rf"score{_MARKUP}(?:\([^()]{{,20}}\){_MARKUP})?(?:is|of)?{_MARKUP}(?P<colon>[:=])?{_MARKUP}{_NUMBER}"
    r"(?P<range> *(?:-|–|to|or) *\d)?"
)
_BARE = re.compile(rf"{_MARKUP}(?:json|text)?{_MARKUP}{_NUMBER}[\s\"'*`.]*")
_SENTENCE_END = re.compile(r"[.!?;]\s|\n")
_LINE_END = re.compile(r"[^\w\n]*+$", re.MULTILINE)
_NEARBY = 200  # Characters of the words before a mention that are looked at.
# Words before or after a mention that make it something other than the judge's own score.
_QUALIFIED = re.compile(r"[a-z](?<!final)(?<!overall)(?<!total)(?<!my)[ _]?$")
_SUPPOSED_BEFORE = re.compile(
    r"\b(?:if|unless|for an?|to (?:get|earn|reach|merit|deserve|achieve)|would (?:be|get|earn|raise)"
    r"|max|maximum|minimum|perfect|top|full|highest|lowest|best|possible)\b"
)
_SUPPOSED_AFTER = re.compile(
    r"""["'*_`]* +(?:would|could|might|needs?|requires?|means?|implies|is (?:for|reserved))\b"""
)
_DENIED = re.compile(r"\b(?:not|never|cannot|than|short of|prevents?)\b|n['’]t\b")


def answer_in(reply: str) -> str:
    """Without the thoughts that some models write out first."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def parse_score(reply: str, low: int, high: int) -> float | None:
    """None if there is no score, if several disagree, or if it is a range or off the scale."""
    scores = {_on_scale(mention, low, high) for mention in _clearest_mentions(answer_in(reply).lower())}
    return scores.pop() if len(scores) == 1 else None


def _clearest_mentions(text: str) -> list[re.Match[str]]:
    """Those of the first kind that the text has.

    The kinds: "Score: 4", from the last one on that ends a line; "Colour score: 4"; a number alone on the last line;
    "a score of 4".
    """
    own: list[re.Match[str]] = []
    labelled, in_prose = [], []
    for mention in _MENTION.finditer(text):
        before = _SENTENCE_END.split(text[max(0, mention.start() - _NEARBY) : mention.start()])[-1]
        if _SUPPOSED_AFTER.match(text, mention.end()):
            continue
        is_supposed, is_qualified = _SUPPOSED_BEFORE.search(before), _QUALIFIED.search(before)
        if mention["colon"] and not is_supposed and not is_qualified:
            own = [mention] if _LINE_END.match(text, mention.end()) else [*own, mention]
        elif mention["colon"] and not (is_supposed and is_qualified):
            labelled.append(mention)
        elif not is_supposed and not _DENIED.search(before):
            in_prose.append(mention)
    bare = _BARE.fullmatch(text.strip().strip("`").strip().rpartition("\n")[2])
    return own or labelled or ([bare] if bare else in_prose)


def _on_scale(mention: re.Match[str], low: int, high: int) -> float | None:
    score, is_range = float(mention["score"].replace(",", ".")), mention.groupdict().get("range")
    return score if low <= score <= high and mention["top"] in (None, str(high)) and not is_range else None
