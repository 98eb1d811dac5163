"""The `serve` command."""

import sys
from contextlib import suppress
from typing import Annotated
lazy import socket
lazy from ipaddress import ip_address

lazy import uvicorn

from governance.cli.context import Context
from governance.cli.output import print_result
from governance.cli.parameters import create_group, declare_option
from governance.errors import GovernanceError
lazy from governance.web.app import create_app
lazy from governance.workers import configure_worker_environment
lazy from governance.workspace import Workspace

commands = create_group()


@commands.command("serve")
def run_server(
    context: Context,
    host: Annotated[
        str, declare_option("--host ADDRESS", "Listen on this address.", show_default=True)
    ] = "127.0.0.1",
    port: Annotated[
        int, declare_option("--port N", "0 selects any free port.", show_default=True, ge=0, le=65535)
    ] = 8000,
) -> None:
    """Run the web console and the HTTP API."""
    configure_worker_environment()
    with Workspace(context.obj.home) as workspace:
        app = create_app(workspace)
        listener = _create_listener(host, port)
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        lines = [f"The console is at {url}. Stop it with Ctrl-C."]
        if not ip_address(address).is_loopback:
            lines.append("Put an HTTPS proxy in front: browsers on other machines cannot log in without one.")
        print_result(context, {"url": url}, "\n".join(lines))
        sys.stdout.flush()
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise GovernanceError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # asyncio does not set TCP_NODELAY on a socket created this way, which adds 40 ms to each response.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
