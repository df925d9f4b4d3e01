"""The URL of a shard folder, kept apart from the secrets that it may hold."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from ..common.errors import UsageError

SCHEMES = ("https", "http", "s3")
_URL_START = re.compile(r"[\w+.:-]+://|(https?|s3):/", re.IGNORECASE)  # A Path drops one slash.
_PATH_PUNCTUATION = "/%:@!$&'()+,;="


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str
    path: str
    login: str = field(repr=False)
    query: str = field(repr=False)

    def __str__(self) -> str:
        """The URL without its secrets, which is safe to show and store."""
        return f"{self.scheme}://{self.host}{self.path}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """No error repeats `text`: in a malformed URL, any part could be the password."""
        try:
            parts = urlsplit(text)
            if parts.scheme not in SCHEMES or "::" in parts.path:
                raise UsageError(
                    "A URL of shards starts with https://, http:// or s3://, and chains no other "
                    "protocol by ::. Copy other shards to a local folder."
                )
            if not parts.hostname or parts.port == 0:
                raise ValueError("no host")
        except ValueError:
            raise UsageError(
                "The URL of the shards is malformed. Write it like https://HOST/FOLDER, with any "
                "password percent-encoded; in Python, as a string and not a Path."
            ) from None
        login, _, host = parts.netloc.rpartition("@")
        if parts.scheme == "s3" and (login or parts.query):
            raise UsageError(
                "An s3:// URL takes no login and no ?. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; in a pattern, use *."
            )
        return cls(parts.scheme, host, parts.path.rstrip("/"), login, parts.query)

    @property
    def name(self) -> str:
        return unquote(self.path.rpartition("/")[2])

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0])

    def request_for(self, name: str) -> str:
        """The whole URL of a file in this folder, secrets included."""
        if self.scheme == "s3":
            return f"{self}/{name}"
        login, query = self.login and f"{self.login}@", self.query and f"?{self.query}"
        path = quote(f"{self.path}/{name}", _PATH_PUNCTUATION)
        return f"{self.scheme}://{login}{self.host}{path}{query}"


def parse_location(location: str | Path) -> Url | Path:
    """A URL or a local path. Printing the result shows no secret."""
    return Url.parse(str(location)) if _URL_START.match(str(location)) else Path(location)
