"""A command as `sweep.json` records it. That file gets shared, so it must hold no secret."""

import os
import re
from collections.abc import Iterable

_HIDDEN = "***"
_SECRET = r"(?:key|token|secret|password|passwd|credentials?|authorization)"
_SHORTEST_SECRET = 8  # A shorter value of a variable may stand in a command by chance.
_BEFORE_A_SECRET = (
    r"(hydra\.launcher\.(?:setup|srun_args|python|additional_parameters\.export)=).*",  # Lines for a shell.
    rf"^([^=]*{_SECRET}=).*",
    rf"(\b\w*{_SECRET}['\"]?\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|[^,&}}\]]+)",
    r"(://)[^/@\s]+(?=@)",
    r"(://[^?\s]*\?)[^\s'\"]+",
)


def without_secrets(command: Iterable[str]) -> list[str]:
    in_environment = [
        value
        for name, value in os.environ.items()
        if re.search(rf"{_SECRET}$", name, re.IGNORECASE) and len(value) >= _SHORTEST_SECRET
    ]
    recorded = []
    for word in command:
        for secret in in_environment:
            word = word.replace(secret, _HIDDEN)
        for pattern in _BEFORE_A_SECRET:
            word = re.sub(pattern, rf"\1{_HIDDEN}", word, flags=re.IGNORECASE | re.DOTALL)
        recorded.append(word)
    return recorded
