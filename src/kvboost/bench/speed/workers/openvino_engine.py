"""OpenVINO GenAI's continuous batching pipeline, stepped by hand, with prefix caching."""

from collections.abc import Iterator
from itertools import count as numbers

import numpy as np
import openvino
import openvino_genai as genai

BLOCK_TOKENS = 32  # of a KV block on a CPU


class Engine:
    version = genai.__version__.partition("-")[0]

    def __init__(
        self, folder: str, threads: int, cache_tokens: int, kv_type: str, batch_tokens: int
    ) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = batch_tokens
        scheduler.num_kv_blocks = cache_tokens // BLOCK_TOKENS  # or it would grow while timed
        properties: dict[str, object] = {"INFERENCE_NUM_THREADS": threads}
        if kv_type:
            properties["KV_CACHE_PRECISION"] = kv_type
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._request_ids = numbers()

    def generate(self, prompts: list[list[int]], count: int) -> Iterator[int]:
        config = genai.GenerationConfig(
            max_new_tokens=count, ignore_eos=True, apply_chat_template=False
        )
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        # A request is cancelled when its handle is dropped, so all are kept.
        handles = [self._pipeline.add_request(next(self._request_ids), x, config) for x in tensors]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            while handles[0].can_read():
                for output in handles[0].read().values():
                    yield from output.generated_ids
