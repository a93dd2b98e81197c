"""Any history keeps the budgets, the reference counts and the namespaces, across all tiers."""

import shutil
import time

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from kvboost import BudgetError, ChunkStrategy, Eviction, KVBoost, TokenKind
from kvboost.cache.store.host_memory import HostMemory
from tests.models import text

SLOTS, TOKEN_BYTES, QUOTA, PIECE = 330, 384, 150_000, 40
salts = st.sampled_from([None, "a", "b"])
prompts = st.lists(st.integers(0, 5), min_size=1, max_size=4)


def tokens_of(pieces):
    return [token for piece in pieces for token in [piece, *text(piece, PIECE - 2), 10 + piece]]


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:  # the writer's thread has just deleted it
        return 0


def test_any_history_keeps_the_reference_counts(model, tokenizer, valkey, tmp_path, skip_ahead):
    loaded = {"host": 0, "disk": 0, "remote": 0}

    class Machine(RuleBasedStateMachine):
        @initialize(
            kv_cache_bits=st.sampled_from([16, 16, 8, 4]),
            eviction=st.sampled_from(Eviction),
            chunk_strategy=st.sampled_from(ChunkStrategy),
            max_host_bytes=st.sampled_from([None, 60_000]),
            max_chunks=st.sampled_from([None, 7]),
        )
        def begin(self, **options):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            self.options = options | {
                "max_cache_bytes": SLOTS * TOKEN_BYTES,
                "disk_cache_dir": tmp_path / "cache",
                "max_disk_bytes": QUOTA,
                "remote_cache": valkey.emptied().url,
            }
            self.seen = {None: set(), "a": set(), "b": set()}
            self.engine = KVBoost(model, tokenizer, chunk_size=32, **self.options)

        def teardown(self):
            if engine := vars(self).pop("engine", None):
                for name, tier in engine.cache_stats()["tiers"].items():
                    loaded[name] += tier["loaded_tokens"]
                engine.close()

        @rule(chunk_size=st.sampled_from([32, 50]))
        def restart(self, chunk_size):
            self.teardown()
            self.engine = KVBoost(model, tokenizer, chunk_size=chunk_size, **self.options)

        @rule(
            batch=st.lists(prompts, min_size=1, max_size=3),
            salt=salts,
            mode=st.sampled_from(["prefix_cache", "chunk_kv_reuse"]),
        )
        def generate(self, batch, salt, mode):
            known, texts = self.seen[salt], list(map(tokens_of, batch))
            before = [
                known | {p for other in batch if other is not own for p in other} for own in batch
            ]
            known.update(*batch)
            try:
                results = self.engine.generate_batch(texts, 3, mode, cache_salt=salt)
                expected = self.engine.generate_batch(texts, 3, "baseline")
            except BudgetError:
                assert self.engine.cache_stats()["pinned_slots"]
                return
            for pieces, allowed, result, full in zip(batch, before, results, expected, strict=True):
                for span in result.spans:
                    if span.kind is not TokenKind.NEW and span.end - span.start > 2:
                        assert (
                            set(pieces[span.start // PIECE : (span.end - 3) // PIECE + 1])
                            <= allowed
                        )
                if result.exact:
                    assert torch.equal(result.first_token_logits, full.first_token_logits)
                    assert result.token_ids == full.token_ids
                else:
                    assert mode == "chunk_kv_reuse" or self.options["kv_cache_bits"] < 16

        @rule(
            pieces=prompts,
            salt=salts,
            pin=st.booleans(),
            ttl=st.sampled_from([None, 50]),
            offset=st.sampled_from([0, 0, 9]),
        )
        def warm(self, pieces, salt, offset, **retention):
            self.seen[salt].update(pieces)
            try:
                self.engine.warm(tokens_of(pieces), offset, cache_salt=salt, **retention)
            except BudgetError:
                assert retention["pin"] or self.engine.cache_stats()["pinned_slots"]

        @rule(what=st.sampled_from(["wait", "reset", "explain"]), pieces=prompts)
        def other(self, what, pieces):
            {
                "wait": lambda: skip_ahead(30),
                "reset": self.engine.reset_cache,
                "explain": lambda: (
                    self.engine.cache_stats()["pinned_slots"]
                    or self.engine.explain(tokens_of(pieces), 1)
                ),
            }[what]()

        @invariant()
        def references_add_up(self):
            self.engine.flush()
            began = time.time()
            stats, cache = self.engine.cache_stats(), self.engine._client.core.cache
            references, host = np.zeros(SLOTS, np.int32), cache.tiers._host_tier
            for chunk in cache.index:
                references[chunk.slots] += 1
                assert chunk.expires > began
            if host and isinstance(host.memory, HostMemory):
                assert sum(map(len, host._handles.values())) <= self.options["max_host_bytes"]
            elif host:
                for slots, _ in host._handles.values():
                    references[slots] += 1
            assert np.array_equal(references, cache._allocator._references)
            assert stats["free_slots"] + stats["cached_slots"] == SLOTS
            assert stats["hot_chunks"] <= (self.options["max_chunks"] or SLOTS)
            assert sum(map(size_of, tmp_path.rglob("*.kv"))) <= QUOTA
            assert not any(tier["failures"] for tier in stats["tiers"].values())

    run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=30))
    assert min(loaded.values()) > 0
