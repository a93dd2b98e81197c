"""Unmodified coding agents run a tool through the server, set up as `docs/clients.md` says.

`make test-agents` installs them, and runs this file in a network namespace that has only loopback.
The model is tiny and scripted, with SmolLM2's tokenizer and a real family's chat template.
"""

import copy
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from kvboost.server.service import Service
from tests.chat.families import with_template
from tests.models import real_tokenizer, tiny_model
from tests.scripted import script_replies
from tests.server.hosts import hosted

ROOT = Path(__file__).parents[2]
INSTALLED = Path(os.environ.get("AGENTS", ROOT / ".venv/agents"))
PYTHON = INSTALLED / "python/bin/python"
TASK, SECRET = "What does note.txt say?", "The tide turns at nine."
OFFLINE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
AGENTS_SDK = f'''
from pathlib import Path
from agents import Agent, Runner, function_tool

@function_tool
def read(path: str) -> str:
    """Return a file's text."""
    return Path(path).read_text()

rules = "".join(f"Rule {{n}}: read a file before you say what is in it. " for n in range(60))
print(Runner.run_sync(Agent("reader", instructions=rules, tools=[read]), {TASK!r}).final_output)
'''


def as_qwen3(name, key, value):
    call = json.dumps({"name": name, "arguments": {key: value}})
    return f"<think>\nI must look.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


def as_qwen3_6(name, key, value):
    call = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
    return f"I must look.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


def as_gptoss(name, key, value):
    return (
        f"<|channel|>analysis<|message|>I must look.<|end|><|start|>assistant to=functions.{name}"
        f"<|channel|>commentary json<|message|>{json.dumps({key: value}, separators=',:')}"
    )


# For each family, how it writes a call and how it opens an answer.
FAMILIES = {
    "qwen3": (as_qwen3, "<think>\nI know.\n</think>\n\n"),
    "qwen3_6": (as_qwen3_6, "I know.\n</think>\n\n"),
    "gptoss": (as_gptoss, "<|channel|>final<|message|>"),
}


class Workplace:
    """A server, an empty home, and a folder with the note in it."""

    def __init__(self, url, folder):
        self.url, self.home, self.folder = url, folder / "home", folder / "project"
        self.home.mkdir()
        self.folder.mkdir()
        (self.folder / "note.txt").write_text(SECRET)

    def documented(self, client):
        """Return the block that the manual gives for a client."""
        page = (ROOT / "docs/clients.md").read_text().replace("http://127.0.0.1:8000", self.url)
        return re.search(rf"(?s)\n## {client}\n.*?```\w+\n(.*?)```", page)[1]

    def run(self, *command, before=""):
        path = f"{INSTALLED}/node_modules/.bin:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-c", f'{before}exec "$@"', "bash", *map(str, command)],
            cwd=self.folder,
            env={"HOME": str(self.home), "PATH": path} | OFFLINE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        if done.returncode:
            raise ChildProcessError(done.stdout + done.stderr)
        return done.stdout


def claude_code(place):
    return place.run("claude", "--print", TASK, before=place.documented("Claude Code"))


def codex(place):
    (place.home / ".codex").mkdir()
    (place.home / ".codex/config.toml").write_text(place.documented("Codex"))
    return place.run("codex", "exec", "--skip-git-repo-check", TASK)


def opencode(place):
    (place.folder / "opencode.json").write_text(place.documented("opencode"))
    return place.run("opencode", "run", TASK)


def agents_sdk(place):
    return place.run(PYTHON, "-c", AGENTS_SDK, before=place.documented("OpenAI Agents SDK"))


@pytest.fixture
def start(serve, monkeypatch):
    """Gives a server whose model makes a call until it has seen the note, and its results."""
    results, record = [], Service._record
    monkeypatch.setattr(Service, "_record", lambda *x: results.append(x[1]) or record(*x))

    def make(family, call, context=65536):
        tokenizer = with_template(copy.deepcopy(real_tokenizer()), family)
        write_call, opening = FAMILIES[family]

        def reply_to(prompt):
            reply = write_call(*call) if call[1] in prompt else f"{opening}A note"
            reply = f"{opening}It says: {SECRET}" if SECRET in prompt else reply
            may_think = not prompt.endswith("</think>\n\n")
            return reply if may_think else reply.partition("</think>\n\n")[2]

        script_replies(monkeypatch, tokenizer, reply_to)
        settings = {"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": context}
        engine = serve(tiny_model(vocab_size=len(tokenizer), **settings), tokenizer, dtype=None)
        return hosted(engine), results

    return make


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("agent", "call"),
    [
        (claude_code, ("Read", "file_path", "note.txt")),
        (codex, ("exec_command", "cmd", "cat note.txt")),
        (opencode, ("read", "filePath", "note.txt")),
        (agents_sdk, ("read", "path", "note.txt")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_agent_runs_a_tool_and_its_next_request_is_exact(start, tmp_path, family, agent, call):
    server, results = start(family, call)
    with server as url:
        assert f"It says: {SECRET}" in agent(Workplace(url, tmp_path))
    (called,) = [result for result in results if result.tool_calls]
    (after,) = [result for result in results if SECRET in result.content]
    share = after.cached_tokens / after.prompt_tokens
    print(f"{agent.__name__}, {family}: {share:.1%} of {after.prompt_tokens:,} tokens exact")
    assert after.exact
    assert after.cached_tokens >= called.prompt_tokens + called.generated_tokens - 1
    assert share >= 0.95


@pytest.mark.parametrize(
    ("agent", "said"),
    [(claude_code, "Prompt is too long"), (codex, "Codex ran out of room")],
    ids=["claude_code", "codex"],
)
def test_an_agent_recognizes_a_prompt_past_the_context(start, tmp_path, agent, said):
    server, _ = start("qwen3", ("read", "path", ""), context=4000)
    with server as url, pytest.raises(ChildProcessError, match=said) as failure:
        agent(Workplace(url, tmp_path))
    assert "assumes a context window" not in str(failure.value)


def test_litellm_is_served_and_recognizes_a_prompt_past_the_context(start, tmp_path):
    too_long = """
anthropic = {"model": "anthropic/local", "api_base": server["api_base"].removesuffix("/v1")}
for each in (server, server | anthropic):
    try:
        litellm.completion(**each, messages=[{"role": "user", "content": "a b " * 999}])
    except litellm.ContextWindowExceededError:
        print("recognized")
"""
    with start("qwen3", ("read", "no such parameter", ""), context=512)[0] as url:
        place = Workplace(url, tmp_path)
        printed = place.run(PYTHON, "-c", place.documented("LiteLLM") + too_long)
    assert ("A note" in printed, printed.count("recognized")) == (True, 2)
