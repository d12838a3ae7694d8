"""Any page in the user's browser can send requests to loopback. These checks tell such requests from the user's own."""

import re
from collections.abc import Mapping

LOOPBACK = "127.0.0.1"
# Any port will do, since a tunnel may change it.
_LOOPBACK_HOST = re.compile(r"(127(\.\d{1,3}){3}|localhost|\[::1\])(:\d+)?")


def names_loopback(headers: Mapping[str, str]) -> bool:
    """A site can point its own name at 127.0.0.1. Its requests then still carry that name as their Host."""
    return bool(_LOOPBACK_HOST.fullmatch(headers.get("host", "")))


def is_from_another_site(headers: Mapping[str, str], may_be_a_link: bool = False) -> bool:
    """A link from elsewhere has no Origin, and is harmless if it only opens a page."""
    if headers.get("origin") not in (None, f"http://{headers.get('host')}"):
        return True
    return not may_be_a_link and headers.get("sec-fetch-site") in ("cross-site", "same-site")
