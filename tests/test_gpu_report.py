"""The script behind `make test-gpu`, on a CPU."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kvboost import KVBoostError
from scripts import gpu_report
from tests.bench.roofline import shorten_roofline


@pytest.fixture
def report(folder, tmp_path, monkeypatch):
    def run(*arguments):
        output = tmp_path / "report.md"
        given = "", "--model", folder, "--output", output, *arguments
        monkeypatch.setattr(sys, "argv", [*map(str, given)])
        return gpu_report.main(), output.read_text()

    return run


@pytest.fixture
def commands_in_this_process(kvboost, monkeypatch):
    """Saves importing torch for each `kvboost` command. Other modules still get a process."""

    def run(command, **keywords):
        if command[2] != "kvboost":
            return subprocess.run(command, **keywords)
        return subprocess.CompletedProcess(command, *kvboost(*command[3:]))

    monkeypatch.setattr(
        gpu_report, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": run})
    )
    monkeypatch.setattr(gpu_report, "print", lambda *_, **__: None, raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    shorten_roofline(monkeypatch)


@pytest.mark.usefixtures("commands_in_this_process")
def test_a_failed_part_is_reported_beside_those_that_passed(report, tmp_path):
    (tests := tmp_path / "test_it.py").write_text("def test_a_kernel():\n    assert 1 == 2\n")
    failed, text = report("--device", "cpu", "--tests", tests, "--quick", "--passages", 2)
    assert failed
    assert re.findall(r"^## .*: (passed|FAILED)", text, re.M) == [*["passed"] * 5, "FAILED"]
    assert "test_a_kernel" in text
    assert re.search(r"rag, \d+ tokens: [\d.]+ times as fast as transformers with no cache", text)


@pytest.mark.usefixtures("commands_in_this_process")
def test_the_benchmark_accepts_the_flags_of_each_race(report, monkeypatch):
    def stop(*_):
        raise KVBoostError("the flags were accepted")

    monkeypatch.setattr("kvboost.cli.bench.speed.load_engine", stop)
    assert report("--device", "cpu", "--tests=--version")[1].count("flags were accepted") == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_nothing_runs_without_the_device(report):
    failed, text = report()
    assert (failed, text.count("## ")) == (True, 1)
    assert "device cuda is not present" in text


def test_a_part_fails_if_its_output_lacks_what_is_expected(tmp_path):
    report = gpu_report.Report(tmp_path / "report.md")
    assert report.run("graphs", "platform", expected=r"cuda graphs +\d+ shapes") is None
    assert report.failures == ["graphs"]


def test_the_weights_are_counted(folder):
    assert gpu_report.weight_bytes(folder) == (folder / "model.safetensors").stat().st_size
