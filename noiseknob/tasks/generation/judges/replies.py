"""Parses the score in a judge's reply. An ambiguous reply has no score, and the judge is then asked again."""

import re

_NUMBER = r"(?P<score>-?\d++(?:[.,]\d++)?+)(?:\s*(?:/|out of)\s*(?P<top>\d++))?+"
_RANGE = r"(?P<range> *(?:-|–|to|or) *\d)?"
_MARKUP = r"""[\s"'*_`]*+"""
# A mention is the word "score" followed by a number, as in "Score: 4/5" or "a score of 4".
_MENTION = re.compile(
    rf"score{_MARKUP}(?:\([^()]{{,20}}\){_MARKUP})?(?:is|of)?{_MARKUP}(?P<colon>[:=])?{_MARKUP}{_NUMBER}{_RANGE}"
)
_BARE_NUMBER = re.compile(rf"{_MARKUP}(?:json|text)?{_MARKUP}{_NUMBER}[\s\"'*`.]*")
_SENTENCE_END = re.compile(r"[.!?;]\s|\n")
_LINE_END = re.compile(r"[^\w\n]*+$", re.MULTILINE)
_LOOKBEHIND = 200  # How many characters before a mention are searched for the words below.
# Words before or after a mention that make it something other than the judge's own score.
_QUALIFIED = re.compile(r"[a-z](?<!final)(?<!overall)(?<!total)(?<!my)[ _]?$")
_HYPOTHETICAL_BEFORE = re.compile(
    r"\b(?:if|unless|for an?|to (?:get|earn|reach|merit|deserve|achieve)|would (?:be|get|earn|raise)"
    r"|max|maximum|minimum|perfect|top|full|highest|lowest|best|possible)\b"
)
_HYPOTHETICAL_AFTER = re.compile(
    r"""["'*_`]* +(?:would|could|might|needs?|requires?|means?|implies|is (?:for|reserved))\b"""
)
_NEGATED = re.compile(r"\b(?:not|never|cannot|than|short of|prevents?)\b|n['’]t\b")


def strip_reasoning(reply: str) -> str:
    """Return the reply without the `<think>` block that some models write first."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def parse_score(reply: str, low: int, high: int) -> float | None:
    """Return the score in a reply, on the scale from `low` to `high`.

    Returns None if there is no score, if several disagree, or if it is a range or is off the scale.
    """
    scores = {_valid_score(mention, low, high) for mention in _clearest_mentions(strip_reasoning(reply).lower())}
    return scores.pop() if len(scores) == 1 else None


def parse_field(reply: str, field: str, low: int, high: int) -> float | None:
    """Return the score under a name in a reply that is like JSON, as in `"Fidelity": "6/10"`.

    `field` is a regular expression for the name, in lower case. Returns None as `parse_score` does.
    """
    name = rf"{field}(?: score| rating)?(?: ?\([^()]{{,20}}\))?{_MARKUP}(?:[:=]|is){_MARKUP}"
    verdict = r"(?:[a-z -]{1,50}\()?"  # As in "Unsure (5)".
    mentions = re.finditer(rf"{name}{verdict}{_NUMBER}{_RANGE}", reply.lower().replace("_", " ").replace("\\", ""))
    scores = {_valid_score(mention, low, high) for mention in mentions}
    return scores.pop() if len(scores) == 1 else None


def parse_rating(reply: str, field: str, low: int, high: int) -> float | None:
    """Return the score in a reply that was asked for nothing else: as `parse_field` finds it, or its only number."""
    numbers = list(re.finditer(f"{_NUMBER}{_RANGE}", reply.lower()))
    if len(numbers) == 1 and (numbers[0]["top"] or _BARE_NUMBER.fullmatch(reply)):
        return _valid_score(numbers[0], low, high)
    return parse_field(reply, field, low, high)


def _clearest_mentions(text: str) -> list[re.Match[str]]:
    """Return the mentions of a score in lower-case text, of the first of these kinds that occurs.

    1. The judge's own score, as in "score: 4". Mentions before the last one that ends a line are dropped.
    2. A score with a label, as in "colour score: 4".
    3. A number alone on the last line.
    4. A score in prose, as in "a score of 4".
    """
    own: list[re.Match[str]] = []
    labelled, in_prose = [], []
    for mention in _MENTION.finditer(text):
        before = _SENTENCE_END.split(text[max(0, mention.start() - _LOOKBEHIND) : mention.start()])[-1]
        if _HYPOTHETICAL_AFTER.match(text, mention.end()):
            continue
        is_hypothetical, is_qualified = _HYPOTHETICAL_BEFORE.search(before), _QUALIFIED.search(before)
        if mention["colon"] and not is_hypothetical and not is_qualified:
            own = [mention] if _LINE_END.match(text, mention.end()) else [*own, mention]
        elif mention["colon"] and not (is_hypothetical and is_qualified):
            labelled.append(mention)
        elif not is_hypothetical and not _NEGATED.search(before):
            in_prose.append(mention)
    last_line = text.strip().strip("`").strip().rpartition("\n")[2]
    bare = _BARE_NUMBER.fullmatch(last_line)
    return own or labelled or ([bare] if bare else in_prose)


def _valid_score(mention: re.Match[str], low: int, high: int) -> float | None:
    """Return a mention's number, or None if it is a range, is off the scale, or is out of another maximum."""
    score, is_range = float(mention["score"].replace(",", ".")), mention.groupdict().get("range")
    return score if low <= score <= high and mention["top"] in (None, str(high)) and not is_range else None
