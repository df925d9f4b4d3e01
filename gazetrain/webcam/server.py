"""Serves the page to one browser on this machine, and passes its camera's frames to a session."""

import asyncio
import base64
import json
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import resources
from typing import Any

from aiohttp import WSMsgType, web

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.serialization import parse
from gazedata.common.signals import deferred_interrupts
from gazedata.progress import note

from .session import CameraFrame, Session, Setup

HOST = "127.0.0.1"
MAX_MESSAGE_BYTES = 8 * 1024**2
FILES = {"": "text/html", "page.js": "text/javascript", "page.css": "text/css"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def serve(session: Session, port: int = 0) -> None:
    """Until the session is finished, or a signal such as Ctrl-C ends it. Port 0 is any free one."""
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Leave out --port.") from None
    with listener, deferred_interrupts() as signals, ThreadPoolExecutor(1) as worker:
        asyncio.run(_Server(session, listener, worker).run(signals))
        signals.clear()  # That is how a session ends, and no failure.


class _Server:
    def __init__(
        self, session: Session, listener: socket.socket, worker: ThreadPoolExecutor
    ) -> None:
        self._session, self._listener, self._worker = session, listener, worker
        self._token, self._port = secrets.token_urlsafe(24), listener.getsockname()[1]
        self._page: web.WebSocketResponse | None = None
        self._failure: Exception | None = None

    async def run(self, signals: list[int]) -> None:
        app = web.Application(middlewares=[self._guard])
        app.add_routes(
            [web.get("/{token}/socket", self._talk), web.get("/{token}/{name:.*}", _file)]
        )
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
        await web.SockSite(runner, self._listener).start()
        # No browser is started, because other users could read the token in its command line.
        note("Open this address in a browser on this computer. Ctrl-C ends the command.")
        print(f"http://{HOST}:{self._port}/{self._token}/", flush=True)
        while not (signals or self._failure or self._session.is_finished):
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)  # For the last reply to leave.
        if page := self._page:
            self._page = None
            await page.close()
        await runner.cleanup()
        if self._failure:
            raise self._failure

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """The token keeps out other users, Host a rebound name, and Origin other sites."""
        host, own = request.headers.get("Host"), f"http://{request.headers.get('Host')}"
        origin = request.headers.get("Origin", None if request.path.endswith("/socket") else own)
        token = request.match_info.get("token", "").encode(errors="replace")
        is_local = host in (f"{HOST}:{self._port}", f"localhost:{self._port}") and origin == own
        if not (is_local and secrets.compare_digest(token, self._token.encode())):
            raise web.HTTPForbidden(text="Open the whole address that gazekit printed.")
        return await handler(request)

    async def _talk(self, request: web.Request) -> web.StreamResponse:
        page = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False, timeout=1)
        await page.prepare(request)
        earlier, self._page = self._page, page
        with suppress(ConnectionError):
            if earlier is not None:
                await earlier.close(code=4000, message=b"The page is now open in another tab.")
        with suppress(ConnectionError):
            await page.send_json(await self._work(self._session.greet))
            async for message in page:
                if message.type is WSMsgType.TEXT and self._page is page:
                    await page.send_json(await self._work(self._answer, message.data))
        if self._page is page:
            self._page = None
            note("The page was closed. Open its address again to go on, or press Ctrl-C.")
        return page

    async def _work(self, function: Callable[..., dict[str, Any]], *texts: str) -> dict[str, Any]:
        """On one thread, so that a session needs no lock. A failure there ends the command."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._worker, function, *texts)
        except Exception as error:
            self._failure = error
            return {
                "failure": str(error) if isinstance(error, GazekitError | OSError) else "A bug."
            }

    def _answer(self, text: str) -> dict[str, Any]:
        try:
            message = parse(dict, json.loads(text))
            if "jpeg" not in message:
                return self._session.start(parse(Setup, message))
            jpeg = base64.b64decode(parse(str, message["jpeg"]).partition(",")[2])
            frame = parse(CameraFrame, message | {"jpeg": jpeg})
            image = frame.decode()
        except (ValueError, RecursionError) as error:
            return {"refused": f"The page sent something unusable: {error}."}
        return self._session.see(frame, image)


async def _file(request: web.Request) -> web.Response:
    if (name := request.match_info["name"]) not in FILES:
        raise web.HTTPNotFound
    text = (resources.files(__package__) / (name or "page.html")).read_text(encoding="utf-8")
    return web.Response(text=text, content_type=FILES[name], headers=HEADERS)
