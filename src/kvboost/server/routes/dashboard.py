"""Serves the dashboard's static files. They need no key, as the page fetches its data with one."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

router = APIRouter()

PAGES = {
    "/": ("dashboard.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
}
POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"


async def page(request: Request) -> Response:
    name, kind = PAGES[request.scope["path"]]
    content = files("kvboost.server").joinpath("dashboard", name).read_bytes()
    return Response(content, headers={"Content-Security-Policy": POLICY}, media_type=kind)


for path in PAGES:
    router.add_api_route(path, page, include_in_schema=False)
