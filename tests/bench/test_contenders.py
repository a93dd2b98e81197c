import torch

from kvboost.bench.contenders import stock_peers
from kvboost.bench.workloads import Workload
from tests.models import stock_logits


def test_each_peer_reuses_its_prefix_and_gives_the_full_reads_logits(model, tokenizer):
    workload = Workload("", ("other", "a long document, then"), ("a long document, why?",))
    expected = stock_logits(model, tokenizer.encode(workload.prompts[0]))[0]
    for peer in stock_peers([model], tokenizer) * 2:
        peer.prepare(workload)
        run = peer.run(workload)
        assert run.reused == (18 / 22 if peer.caches else 0)
        torch.testing.assert_close(run.logits, expected, atol=1e-4, rtol=0)
