"""Keeps secrets, such as API keys, out of everything that a sweep writes, because its files get shared.

A checked config holds a placeholder for each secret. The placeholder names the environment variable that carries
the value to workers and jobs.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, get_args

from pydantic import SecretStr

from noiseknob.errors import UserError

_HIDDEN = "***"
_SECRET_ENDINGS = ("api_key", "token", "secret", "password")
_CREDENTIAL_ENDINGS = ("api_key", "password")  # These cannot change a result. A `pad_token` or a watermark can.
_VARIABLE = r"NOISEKNOB_SECRET_[0-9A-F]{16}(?:_JSON)?"  # A value that is not a string is written as JSON.
_HASH_ITERATIONS = 100_000  # The hash is shared in place of the secret, so guessing must be slow.
_SHORTEST_SECRET = 8  # A shorter value may occur within other words by chance.
_SECRET_NAME = r"(?:key|token|secret|password|passwd|credentials?|authorization)"
# In each pattern, group 1 is kept and the rest of the match is hidden.
_COMMAND_PATTERNS = (
    r"(hydra\.launcher\.(?:setup|srun_args|python|additional_parameters\.export)=).*",  # Shell commands.
    rf"^([^=]*{_SECRET_NAME}=).*",
    rf"(\b\w*{_SECRET_NAME}['\"]?\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|[^,&}}\]]+)",
    r"(://)[^/@\s]+(?=@)",  # A URL's user and password.
    r"(://[^?\s]*\?)[^\s'\"]+",  # A URL's query.
)
_values: dict[str, str] = {}  # The secrets that this process has hidden, by variable.
Annotations = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def _variable_of(value: Any) -> str | None:
    """Return the environment variable that a placeholder names, or None for any other value."""
    match = re.fullmatch(rf"<({_VARIABLE})>", value) if isinstance(value, str) else None
    return match[1] if match else None


@cache
def _slow_hash(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"noiseknob", _HASH_ITERATIONS, 8).hex().upper()


def _placeholder(value: Any) -> Any:
    """Remember a secret and return its placeholder. None, a boolean and an empty value are returned as they are."""
    if value in (None, "", [], {}) or isinstance(value, bool) or _variable_of(value):
        return value
    text, suffix = (value, "") if isinstance(value, str) else (json.dumps(value), "_JSON")
    variable = f"NOISEKNOB_SECRET_{_slow_hash(text)}{suffix}"
    _values[variable] = text
    return f"<{variable}>"


def _holds_secret(annotation: Any) -> bool:
    """Return whether an annotation is `SecretStr`, or has it among its parts. It may be an unevaluated string."""
    if isinstance(annotation, str):
        return "SecretStr" in annotation
    return annotation is SecretStr or any(map(_holds_secret, get_args(annotation)))


def hide_secrets(value: Any, annotations: Annotations = lambda spec: {}) -> Any:
    """Return a config with a placeholder for each secret in it.

    Args:
        value: Plain data, of any depth.
        annotations: Maps a dict within it to the annotations of the class that it names, if any.
    """
    if isinstance(value, list):
        return [hide_secrets(item, annotations) for item in value]
    if not isinstance(value, Mapping):
        return value
    types = annotations(value)
    secret = {key for key in value if str(key).lower().endswith(_SECRET_ENDINGS) or _holds_secret(types.get(key))}
    return {
        key: _placeholder(item) if key in secret else hide_secrets(item, annotations) for key, item in value.items()
    }


def reveal_secrets(value: Any, key: str = "") -> Any:
    """Return a config with each secret in place of its placeholder. `key` names the config in the error message."""
    if isinstance(value, list):
        return [reveal_secrets(item, key) for item in value]
    if isinstance(value, Mapping):
        return {name: reveal_secrets(item, f"{key}.{name}") for name, item in value.items()}
    if not (variable := _variable_of(value)):
        return value
    if (text := _values.get(variable, os.environ.get(variable))) is None:
        raise UserError(
            f"{key} is a secret, which no file holds, and ${variable} is not set; set it to that secret, or for a "
            "job let sbatch export the environment"
        )
    return json.loads(text) if variable.endswith("_JSON") else text


def _placeholders(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the environment variable of each placeholder in a config."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _placeholders(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _placeholders(item, key)
    elif variable := _variable_of(value):
        yield key, variable


def export_secrets(config: Any) -> None:
    """Put a config's secrets into the environment, which workers and jobs inherit."""
    os.environ.update({variable: _values[variable] for _, variable in _placeholders(config) if variable in _values})


def without_credentials(value: Any) -> Any:
    """Return a config without its API keys and passwords, so that changing one changes no cache key."""
    if isinstance(value, list):
        return list(map(without_credentials, value))
    if not isinstance(value, Mapping):
        return value
    credentials = [key for key in value if str(key).lower().endswith(_CREDENTIAL_ENDINGS) and _variable_of(value[key])]
    return {key: _HIDDEN if key in credentials else without_credentials(item) for key, item in value.items()}


def redact(text: str) -> str:
    """Return a message or traceback with `***` in place of each secret, and of each variable that looks like one."""
    variables = (os.environ | _values).items()
    known = [value for name, value in variables if re.fullmatch(_VARIABLE, name)]
    likely = [value for name, value in variables if re.search(rf"{_SECRET_NAME}$", name, re.IGNORECASE)]
    for secret in sorted({*known, *likely}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
        elif secret in known:
            text = re.sub(rf"(?<![\w.]){re.escape(secret)}(?!\.?\w)", _HIDDEN, text)
    return text


def without_secrets(command: Iterable[str], configs: Any = ()) -> list[str]:
    """Return a command's words with keys, tokens, passwords and the launcher's shell commands replaced by `***`.

    The value of an override is also hidden if it set a secret in one of the checked `configs`.
    """
    secret_keys = {key for key, _ in _placeholders(list(configs))}
    recorded = []
    for word in map(redact, command):
        name = word.partition("=")[0]
        key = name.lstrip("+~")
        is_secret = any(f"{secret}.".startswith(f"{key}.") or key.startswith(f"{secret}.") for secret in secret_keys)
        if is_secret and "." in key:
            word = f"{name}={_HIDDEN}"
        for pattern in _COMMAND_PATTERNS:
            word = re.sub(pattern, rf"\1{_HIDDEN}", word, flags=re.IGNORECASE | re.DOTALL)
        recorded.append(word)
    return recorded
