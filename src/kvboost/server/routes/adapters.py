"""Admin routes that load, reload and unload registered LoRA adapters, by name and never by path."""

import asyncio

from fastapi import APIRouter, Response

from kvboost.errors import ModelError
from kvboost.server.request_log import log
from kvboost.server.routes.common import CallerDep, ServiceDep
from kvboost.server.wire import APIError, json_response

router = APIRouter()


@router.put("/v1/adapters/{name}")
async def load(name: str, caller: CallerDep, service: ServiceDep) -> Response:
    caller.require_admin("loading an adapter")
    if not (path := service.settings.adapter_path(name)):
        raise APIError(
            "no adapter of that name is registered; see --adapter and --adapter-dir", 404
        )
    try:
        await asyncio.to_thread(service.engine.load_adapter, name, path)
    except ModelError as error:
        log.warning("%a", str(error))
        raise APIError(str(error).replace(path, name)) from None
    return json_response({"adapters": service.engine.adapters})


@router.delete("/v1/adapters/{name}")
async def unload(name: str, caller: CallerDep, service: ServiceDep) -> Response:
    caller.require_admin("unloading an adapter")
    if name not in service.engine.adapters:
        raise APIError("no adapter of that name is loaded", 404)
    service.unloaded.add(name)
    await asyncio.to_thread(service.engine.unload_adapter, name)
    return json_response({"adapters": service.engine.adapters})
