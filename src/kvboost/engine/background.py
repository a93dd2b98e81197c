"""Work for idle time: reading exactly what was served approximately."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kvboost.arrays import Ints
from kvboost.engine.outputs import Reply
from kvboost.engine.request import Request
from kvboost.options import Generation, GenerationMode, Options
from kvboost.results import TokenKind
from kvboost.sampling.divergence import divergence

BACKLOG = 32  # older chores are forgotten
QUIET_SECONDS = 0.05  # so that calls in a row do not each wait for a step of this


@dataclass(frozen=True, eq=False)
class Chore:
    served: Request
    audits: bool  # or else heals


class IdleWork:
    """A thread runs the chores as background requests, newest first, and ends when it must yield.

    Healing reads a prompt and its reply exactly. An audit answers the prompt again from exact KV.
    """

    def __init__(
        self,
        options: Options,
        make_reply: Callable[[Ints, Generation], Reply],
        run: Callable[[Request, Callable[[], bool]], None],
    ) -> None:
        self._options, self._make_reply, self._run = options, make_reply, run
        self._lock = threading.RLock()  # a stream may be collected while this thread holds it
        self._chores: deque[Chore] = deque(maxlen=BACKLOG)
        self._working = self._woken = False
        self._chance = random.Random()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._chores.clear()
            self._healed = self._audited = self._compared = self._agreed = 0
            self._divergence = 0.0

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return {
                "idle_backlog": len(self._chores),
                "healed_requests": self._healed,
                "audited_requests": self._audited,
                "audit_agreement": self._agreed / self._compared if self._compared else None,
                "audit_divergence": self._divergence / self._audited if self._audited else None,
            }

    def after(self, request: Request) -> None:
        """Called when any request's caller is done with it."""
        with self._lock:
            reply = request.reply
            if request.counted and reply and request.count(TokenKind.MOVED) and not request.error:
                if reply.finish_reason and self._chance.random() < self._options.audit_rate:
                    self._chores.append(Chore(request, audits=True))
                if self._options.heal:
                    self._chores.append(Chore(request, audits=False))
            self._woken = True
            if self._chores and not self._working and not exiting():
                threading.Thread(target=self._work, name="kvboost-idle", daemon=False).start()
                self._working = True

    def _work(self) -> None:
        yielded = False
        while chore := self._next(yielded):
            request = self._request_for(chore)
            try:
                self._run(request, partial(self._chores.__contains__, chore))
            except Exception as error:  # only an optimisation is lost
                request.end(error)
            yielded = not request.error and not request.is_complete
            with self._lock:
                if not yielded and chore in self._chores:
                    self._chores.remove(chore)
                    self._record(chore, request)

    def _next(self, yielded: bool) -> Chore | None:
        while True:
            with self._lock:
                if not self._chores or exiting() or (yielded and not self._woken):
                    self._working = False
                    return None
                if not self._woken:
                    return self._chores[-1]
                self._woken = yielded = False
            time.sleep(QUIET_SECONDS)

    def _request_for(self, chore: Chore) -> Request:
        served, reply = chore.served, None
        prompt, given = served.asked, served.reply
        if given and chore.audits:
            limit = 1 if given.generation.samples else given.limit
            greedy = replace(given.generation, max_new_tokens=limit, do_sample=False)
            reply = self._make_reply(prompt, greedy)
        elif given:  # the last token has no KV yet, and may not have a slot or a position
            prompt = np.append(prompt, given.tokens[:-1]).astype(np.int32)
        request = Request(
            prompt,
            served.tenant,
            GenerationMode.PREFIX_CACHE,
            reply,
            adapter=served.adapter,
            counted=False,
            keeps=self._options.heal,
            background=True,
        )
        request.asked = served.asked  # whose length may decide its rotation
        return request

    def _record(self, chore: Chore, request: Request) -> None:
        exact, given = request.reply, chore.served.reply
        if request.error:
            return
        if not exact or not given or exact.first_logits is None or given.first_logits is None:
            self._healed += 1
            return
        self._audited += 1
        self._divergence += divergence(exact.first_logits, given.first_logits)
        if not given.generation.samples:  # sampled replies differ anyway
            self._compared += 1
            self._agreed += exact.tokens == given.tokens


def exiting() -> bool:
    """Whether Python is waiting for threads to end."""
    return not threading.main_thread().is_alive()
