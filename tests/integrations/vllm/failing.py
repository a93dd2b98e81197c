"""A connector for vLLM to load, whose loads fail halfway in requests with the salt "failing"."""

from unittest.mock import patch

from kvboost.engine.input_processor import namespace_of
from kvboost.integrations.vllm import KVBoostConnector  # noqa: F401
from kvboost.integrations.vllm.worker import CacheWorker

_load = CacheWorker._load


def _load_or_fail(worker, ticket, blocks):
    write_kv = worker._model.write_kv

    def write_garbage_and_fail(layer, key, value, slots):
        write_kv(layer, key + 1, value + 1, slots)
        if layer == 10:
            raise OSError("the load was made to fail")

    if worker._sequences[ticket].request.tenant != namespace_of("failing"):
        return _load(worker, ticket, blocks)
    with patch.object(worker._model, "write_kv", write_garbage_and_fail):
        return _load(worker, ticket, blocks)


CacheWorker._load = _load_or_fail
