"""A receiver's Apprise URL, split into one destination for each recipient so that they fail independently."""

import re
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

lazy from apprise import Apprise, AppriseAsset, NotifyFormat, NotifyType, URLBase

from governance.errors import RefusedError
from governance.hashing import hash_values

# Apprise's default of 4 s is shorter than many webhooks need, and each timeout causes a duplicate.
TIMEOUT_SECONDS = 30.0
_MARKDOWN_SYNTAX = re.compile(r"[\\*`~\[]|\b_|_\b|^[#>]", re.MULTILINE)


@dataclass(frozen=True)
class Destination:
    """One recipient, with the Apprise `plugin` that sends to it."""

    # The receiver's name, followed by a hash of the recipient if the URL names several.
    key: str
    # For error messages. It contains no part of the URL.
    description: str
    plugin: Any

    def send_message(self, title: str, lines: list[str], *, is_urgent: bool) -> bool:
        """Send `title` and `lines`, as a warning if `is_urgent`, and return whether that succeeded.

        Apprise's error text is discarded, since it may contain the URL.
        """
        service = Apprise(asset=self.plugin.asset)
        service.add(self.plugin)
        body = "\n".join(lines)
        body_format = NotifyFormat.TEXT
        if self.plugin.notify_format == NotifyFormat.MARKDOWN:
            # Teams needs a blank line between lines, and Apprise's conversion escapes every full stop.
            body = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", "\n\n".join(lines))
            body_format = NotifyFormat.MARKDOWN
        result = service.notify(
            title=title,
            body=body,
            body_format=body_format,
            notify_type=NotifyType.WARNING if is_urgent else NotifyType.INFO,
        )
        return bool(result)


@lru_cache(maxsize=256)
def parse_destinations(receiver_name: str, url: str) -> list[Destination]:
    """Return one destination for each recipient in `url`, the Apprise URL of `receiver_name`."""
    # Without the empty image URLs, each chat client would fetch an icon from GitHub.
    asset = AppriseAsset(
        app_id="governance", async_mode=False, http_redirects=False, image_url_mask="", image_url_logo=""
    )
    service = Apprise(asset=asset)
    if not service.add(url) or len(service) != 1:
        raise RefusedError("the URL must be exactly one Apprise URL, such as mailtos://... or slack://...")
    (plugin,) = service
    for name in ("socket_connect_timeout", "socket_read_timeout"):
        if getattr(plugin, name) == getattr(URLBase, name):
            setattr(plugin, name, TIMEOUT_SECONDS)
    plugins = _split_by_recipient(plugin)
    if len(plugins) <= 1:
        return [Destination(receiver_name, f"the receiver {receiver_name}", plugin)]
    return [
        Destination(
            f"{receiver_name}/{hash_values(recipient)[:8]}",
            f"recipient {number} of {len(plugins)} of the receiver {receiver_name}",
            recipient_plugin,
        )
        for number, (recipient, recipient_plugin) in enumerate(plugins.items(), 1)
    ]


def _split_by_recipient(plugin: Any) -> dict[str, Any]:
    """Return a copy of `plugin` for each of its addresses, channels or phone numbers."""
    attribute = "channels" if hasattr(plugin, "channels") else "targets"
    if not isinstance(recipients := getattr(plugin, attribute, None), list):
        return {}
    overrides: dict[str, Any] = {}
    if hasattr(plugin, "smtp_host"):
        # An email target is a display name and an address.
        copied_targets = [(False, address) for address in (*sorted(plugin.cc), *sorted(plugin.bcc))]
        recipients = list({target[1]: target for target in (*recipients, *copied_targets)}.values())
        overrides = {"cc": set(), "bcc": set()}
    plugins = {str(recipient): copy(plugin) for recipient in recipients}
    for recipient in recipients:
        vars(plugins[str(recipient)]).update(overrides, **{attribute: [recipient]})
    return plugins
