"""vLLM's CPU backend, stepped by hand, with prefix caching."""

from collections.abc import Iterator
from itertools import count as numbers
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind


class Engine:
    version = vllm.__version__

    def __init__(self, **settings: Any) -> None:
        self._llm = vllm.LLM(enable_prefix_caching=True, skip_tokenizer_init=True, **settings)
        self._request_ids = map(str, numbers())

    def generate(self, prompts: list[list[int]], count: int) -> Iterator[int]:
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=count,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        engine, ids = self._llm.llm_engine, [next(self._request_ids) for _ in prompts]
        for request_id, prompt in zip(ids, prompts, strict=True):
            engine.add_request(request_id, {"prompt_token_ids": prompt}, sampling)
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.request_id == ids[0]:
                    yield from output.outputs[0].token_ids
