"""The manual's code runs, with a tiny model under every name, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
import typer

from kvboost import KVBoost
from kvboost.cli import app
from kvboost.text.prompt_files import records
from tests.integrations.vllm.server import with_connector
from tests.models import tiny_model
from tests.server.hosts import hosted, launched

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONG = "bench", "simulate", "serve"  # only parsed here; other tests run them


def blocks(language):
    pattern = rf"(?s)```{language}\n(.*?)```"
    # The retrieval page's programs need its server, so they have a test of their own.
    pages = [page for page in PAGES if (page.stem, language) != ("retrieval", "python")]
    found = [(page.stem, x) for page in pages for x in re.findall(pattern, page.read_text())]
    return [pytest.param(block, id=name) for name, block in found]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch, folder):
    load, pipeline = KVBoost.from_pretrained.__func__, transformers.pipeline
    monkeypatch.setattr(
        KVBoost, "from_pretrained", classmethod(lambda cls, _, **x: load(cls, folder, **x))
    )
    monkeypatch.setattr("transformers.pipeline", lambda task, _: pipeline(task, str(folder)))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    for target in (".", "docs", "passages"):
        (tmp_path / target).mkdir(exist_ok=True)
        shutil.copy(ROOT / "LICENSE", tmp_path / target)
    for name in ("prompts.jsonl", "trace.jsonl.gz"):
        (tmp_path / name).write_text(json.dumps("The tide came in.") + "\n")


@pytest.mark.parametrize("block", blocks("python"))
def test_python_runs(block, serve, tokenizer, capsys):
    with hosted(serve()) as url:
        exec(
            block.replace("http://127.0.0.1:8000", url),
            {"model": tiny_model(), "tokenizer": tokenizer},
        )
    printed = capsys.readouterr().out
    assert bool(printed) == ("print(" in block)
    for said in re.findall(r"# exact: (\w+)", block):
        assert f" {said}\n" in printed


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_run(block, kvboost):
    targets, project = (ROOT / "Makefile").read_text(), (ROOT / "pyproject.toml").read_text()
    for words in filter(
        None, (shlex.split(x, comments=True) for x in block.replace("\\\n", "").splitlines())
    ):
        if words[0] == "make":
            assert f"\n{words[1]}:" in targets
        elif words[0] == "pip":
            assert all(f"\n{x} = [" in project for x in words[2].strip(".[]").split(","))
        elif words[0] == "python":
            script = words[2].replace(".", "/") + ".py" if words[1] == "-m" else words[1]
            assert (ROOT / script).is_file()
        elif words[:2] == ["serve", "run"]:
            from kvboost.cluster import application

            assert application(dict(x.split("=") for x in [*words[3:], "api_keys=a"]))
        elif words[0] == "vllm":  # these are the flags that `make test-vllm` starts vLLM with
            assert tuple(words[3:]) == with_connector(max_cache_bytes="2GB")
        elif words[1] in LONG:
            command, rest = typer.main.get_command(app), words[1:]
            while rest and rest[0] in getattr(command, "commands", ()):
                command = command.commands[rest.pop(0)]
            command.make_context("kvboost", rest)
        else:
            assert kvboost(*words[1:])[0] == 0, words


def test_the_retrieval_page_runs_from_its_first_command_to_a_hit_after_a_restart(
    kvboost, folder, tmp_path, capsys
):
    page = (ROOT / "docs" / "retrieval.md").read_text().replace("\\\n", "")
    warm, serve = (shlex.split(x) for x in re.findall(r"(?m)^kvboost (.*)", page))
    assert kvboost(*warm)[0] == 0
    flags = serve[serve.index("--disk-cache-dir") :]
    for key in "team-a", "team-b":
        with launched(folder, tmp_path / "log", *flags) as (process, url):
            for block in re.findall(r"(?s)```python\n(.*?)```", page):
                exec(block.replace("http://127.0.0.1:8000", url).replace("team-a", key), {})
            process.terminate()
            process.wait()
        assert int(re.search(r"(\d+)% of the prompt tokens", capsys.readouterr().out)[1]) > 70


@pytest.mark.parametrize("block", blocks("json"))
def test_json_lines_parse(block):
    assert len(list(records(block, "the block"))) == len(block.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
