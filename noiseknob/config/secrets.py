"""Hides secrets in the command that `sweep.json` records, because that file gets shared."""

import os
import re
from collections.abc import Iterable

_HIDDEN = "***"
_SECRET_NAME = r"(?:key|token|secret|password|passwd|credentials?|authorization)"
_SHORTEST_SECRET = 8  # A shorter value of an environment variable may occur in a command by chance.
# In each pattern, group 1 is kept and the rest of the match is hidden.
_SECRET_PATTERNS = (
    r"(hydra\.launcher\.(?:setup|srun_args|python|additional_parameters\.export)=).*",  # Shell commands.
    rf"^([^=]*{_SECRET_NAME}=).*",
    rf"(\b\w*{_SECRET_NAME}['\"]?\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|[^,&}}\]]+)",
    r"(://)[^/@\s]+(?=@)",  # A URL's user and password.
    r"(://[^?\s]*\?)[^\s'\"]+",  # A URL's query.
)


def without_secrets(command: Iterable[str]) -> list[str]:
    """Return a command's words with keys, tokens, passwords and the launcher's shell commands replaced by `***`."""
    in_environment = [
        value
        for name, value in os.environ.items()
        if re.search(rf"{_SECRET_NAME}$", name, re.IGNORECASE) and len(value) >= _SHORTEST_SECRET
    ]
    recorded = []
    for word in command:
        for secret in in_environment:
            word = word.replace(secret, _HIDDEN)
        for pattern in _SECRET_PATTERNS:
            word = re.sub(pattern, rf"\1{_HIDDEN}", word, flags=re.IGNORECASE | re.DOTALL)
        recorded.append(word)
    return recorded
