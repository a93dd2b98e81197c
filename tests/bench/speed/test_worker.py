import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from kvboost.bench.speed import openvino_peer
from kvboost.bench.speed.comparison import Comparison
from kvboost.bench.speed.engines import PeerError
from kvboost.bench.speed.peers import _folder, check_output
from kvboost.bench.speed.startup import first_output
from kvboost.bench.speed.worker import WorkerPeer, WorkerSpec
from kvboost.bench.speed.workloads import Workload
from kvboost.errors import ModelError
from kvboost.options import Options

# It records how many tokens of each prompt a prefix cache would have to compute.
ENGINE = """
import json, os

class Engine:
    version = "1.0"

    def __init__(self, log, reply=(7,) * 8, on_x="pass"):
        print("noise")
        self.log, self.reply, self.on_x, self.held = log, reply, on_x, [[]]

    def generate(self, prompts, count):
        if len(set(prompts[0][1:])) == 1:
            exec(self.on_x)
        hits = [max(len(os.path.commonprefix([p, h])) for h in self.held) for p in prompts]
        with open(self.log, "w") as file:
            json.dump([prompts, [len(p) - hit for p, hit in zip(prompts, hits)]], file)
        self.held += prompts
        yield from self.reply[:count]
"""
DOCUMENT = Workload("document", ("a long document, then",), ("a long document, why?",))


@pytest.fixture
def start(tmp_path, tokenizer):
    (script := tmp_path / "engine.py").write_text(ENGINE)
    started = []

    def start(python=sys.executable, **settings):
        settings["log"] = str(tmp_path / "log")
        spec = WorkerSpec("peer", str(len(started)), Path(python), script, settings)
        started.append(WorkerPeer(spec, tokenizer))
        return started[-1]

    yield start
    for worker in started:
        worker.close()
        assert not psutil.pid_exists(worker._process.pid)


def test_every_round_computes_the_tokens_that_the_workload_leaves_uncached(
    start, tokenizer, tmp_path
):
    worker, cold = start(), Workload("cold", (), DOCUMENT.prompts)
    batch = Workload("", DOCUMENT.seen, ("a long document, 1?", "a long document, 2?"))
    sent = []
    for workload, uncached in [(DOCUMENT, [4]), (cold, [22]), (batch, [2, 2])] * 2:
        worker.prepare(workload)
        worker.run(workload)
        prompts, computed = json.loads((tmp_path / "log").read_text())
        assert computed == uncached
        sent.append(prompts)
    assert sent[0] == [tokenizer.encode(DOCUMENT.prompts[0])]


def test_a_worker_is_stopped_while_it_is_not_timed(start):
    worker = start()
    for _ in range(2):
        assert os.WIFSTOPPED(os.waitpid(worker._process.pid, os.WUNTRACED)[1])
        worker.prepare(DOCUMENT)
        assert psutil.Process(worker._process.pid).status() != psutil.STATUS_STOPPED
        worker.run(DOCUMENT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"python": "/no/python"}, "cannot run /no/python"), ({"speed": 1}, "TypeError.*'speed'")],
)
def test_a_worker_that_cannot_start_gives_its_error(start, settings, message):
    with pytest.raises(PeerError, match=message):
        start(**settings)


def test_the_race_reports_the_workers_that_fail_and_goes_on(start, serve):
    workers = [start(on_x="1 / 0"), start(on_x="exit('no memory')"), start(reply=[7]), start()]
    failures = {}
    race = Comparison(serve(), workers, None, failures)
    outcomes = race.run([Workload("", (), ("x" * 9,)), DOCUMENT], 2, lambda *_: None)
    assert [each.peers["peer"].name for each in outcomes] == ["peer, 3"] * 2
    assert failures == {
        "peer, 0": "ZeroDivisionError: division by zero",
        "peer, 1": "its process ended with status 1: no memory",
        "peer, 2": "it gave 1 tokens when asked for 2",
    }


def test_a_worker_must_give_the_models_own_output(start, serve, monkeypatch):
    monkeypatch.setattr("kvboost.bench.prose.sentences", lambda: ["Some text."])
    monkeypatch.setattr("kvboost.bench.speed.peers.MAX_REGRET", 1e-3)  # a random model is unsure
    engine = serve()
    check_output(start(reply=engine.generate("Some text.", 8, ignore_eos=True).token_ids), engine)
    with pytest.raises(PeerError, match="not this model's"):
        check_output(start(), engine)


def test_a_model_is_exported_once_for_each_format_and_content(tmp_path):
    python, calls, checkpoint = tmp_path / "python", tmp_path / "calls", tmp_path / "model"
    python.write_text(
        f'#!/bin/sh\necho >> "{calls}"\nfor last; do :; done\nmkdir "$last"\n'
        'case "$*" in *"format int8"*) echo no int8; exit 1; esac\n'
    )
    python.chmod(0o700)
    checkpoint.mkdir()

    def export(weight_format):
        return openvino_peer.export(python, "a/b", checkpoint, weight_format, tmp_path / "exports")

    folders = {export("fp16"), export("fp16"), export("int4")}
    (checkpoint / "model.safetensors").write_text("new")
    folders.add(export("fp16"))
    assert len(folders) == len(calls.read_text()) == 3
    with pytest.raises(PeerError, match="export failed: no int8"):
        export("int8")
    assert set((tmp_path / "exports").iterdir()) == folders


def test_a_new_process_is_measured_without_its_parents_memory():
    def peak(megabytes):
        return first_output("", ["-c", f"print(len(b'x' * {megabytes} * 10**6))"], os.environ)[1]

    assert peak(0) < 60e6 < peak(60) < 120e6
    with pytest.raises(ModelError, match="it failed in a new process: why"):
        first_output("it", ["-c", "exit('why')"], os.environ)


def test_a_peer_gets_the_checkpoint_from_the_cache_dir_that_was_given(tmp_path):
    (snapshot := tmp_path / "models--a--b" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert _folder("a/b", Options(cache_dir=tmp_path, revision=snapshot.name)) == snapshot
