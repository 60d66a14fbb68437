"""What each path answers. None of them touches a driver or a sensor."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import TYPE_CHECKING

from aiohttp import hdrs, web

from accelscope.export.formats import accepts_gzip, negotiate
from accelscope.export.renderer import Renderer
from accelscope.model.snapshot import Snapshot

if TYPE_CHECKING:
    from accelscope.web.status.page import Page

_PAGE_FILES = "/status/"


class Routes:
    def __init__(
        self,
        renderer: Renderer,
        snapshot: Callable[[], Snapshot],
        first_poll: Callable[[], Awaitable[None]],
        note_scrape: Callable[[str, float], None],
        make_page: Callable[[], "Page"],
    ) -> None:
        self._page = cache(make_page)
        self._note_scrape = note_scrape
        self._renderer = renderer
        self._snapshot = snapshot
        self._first_poll = first_poll
        self._table = {
            "/": self._page_file,
            "/status/data": self._page_data,
            "/metrics": self._metrics,
            "/api/v1/snapshot": self._snapshot_json,
            # That a probe is answered shows that the loop runs and that the listener is bound.
            "/-/healthy": self._ok,
            "/-/ready": self._ok,
            "/health": self._ok,  # where dcgm-exporter's probes look
        }

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        route = self._table.get(request.path)
        if route is None and request.path.startswith(_PAGE_FILES):
            route = self._page_file
        if route is None:
            raise web.HTTPNotFound
        if request.method not in (hdrs.METH_GET, hdrs.METH_HEAD):
            raise web.HTTPMethodNotAllowed(request.method, (hdrs.METH_GET, hdrs.METH_HEAD))
        return await route(request)

    async def _page_file(self, request: web.BaseRequest) -> web.Response:
        name = "index.html" if request.path == "/" else request.path.removeprefix(_PAGE_FILES)
        return await self._page().file(request, name)

    async def _page_data(self, request: web.BaseRequest) -> web.Response:
        await self._first_poll()
        return self._page().data(request)

    async def _ok(self, request: web.BaseRequest) -> web.Response:
        return web.Response(text="OK\n")

    async def _snapshot_json(self, request: web.BaseRequest) -> web.Response:
        await self._first_poll()
        return web.json_response(self._snapshot().to_dict())

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        await self._first_poll()
        form = negotiate(request.headers.get(hdrs.ACCEPT, ""))
        body = await self._renderer.render(form)
        if request.method == hdrs.METH_GET:
            scraper = f"{request.remote} {request.headers.get(hdrs.USER_AGENT, '')[:100]}"
            self._note_scrape(scraper, body.viewed_at)
        headers = {"Content-Type": form.content_type, "Vary": "Accept, Accept-Encoding"}
        if accepts_gzip(request.headers.get(hdrs.ACCEPT_ENCODING, "")):
            return web.Response(body=body.gzipped, headers={**headers, "Content-Encoding": "gzip"})
        return web.Response(body=body.plain, headers=headers)
