"""Tools, template variables and the parts of a reply, through the engine's own methods."""

import asyncio
from functools import partial

import pytest

from kvboost import DeltaKind, OptionError, PromptError
from kvboost.sampling.sampler import Sampler
from tests.chat.families import ARGUMENTS, REPLIES, THOUGHT, TOOL
from tests.models import EOS

HI = [{"role": "user", "content": "Hi"}]


def weather(city: str, days: int):
    """The forecast.

    Args:
        city: A city.
        days: How many days.
    """


@pytest.fixture
def engine(serve_family):
    engine = serve_family("qwen3")
    engine.replies += [REPLIES["qwen3"]] * 5
    return engine


def test_a_tool_loop_is_an_exact_hit_and_output_text_stays_the_whole_reply(engine):
    first = engine.generate(HI, 200, tools=[weather])
    (call,) = first.tool_calls
    assert (first.reasoning, first.content, call.arguments) == (THOUGHT, "", ARGUMENTS)
    assert first.output_text == REPLIES["qwen3"]
    history = [*HI, first.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    second = engine.generate(history, 1, tools=[weather])
    assert second.cached_tokens == first.prompt_tokens + first.generated_tokens - 1
    assert second.exact
    assert engine.prompts[1] == engine.tokenizer.apply_chat_template(
        history, tools=[weather], tokenize=False, add_generation_prompt=True
    )


def test_every_method_takes_the_chat_options(engine):
    options = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": False}}
    ids = engine.tokenizer.apply_chat_template(HI, tools=[TOOL])["input_ids"]
    engine.warm(HI, **options)
    assert engine.explain(HI, **options).cached_tokens == len(ids)

    async def run():
        parts = [part async for part in engine.astream(HI, 200, **options).parts()]
        return parts, await engine.agenerate(HI, 200, **options)

    awaited_parts, awaited = asyncio.run(run())
    for parts in (awaited_parts, list(engine.stream(HI, 200, **options).parts())):
        assert "".join(x.text for x in parts if x.kind is DeltaKind.REASONING) == THOUGHT
        assert parts[-1].call.arguments == ARGUMENTS
    for result in (awaited, *engine.generate_batch([HI, HI], 200, **options)):
        assert result.tool_calls[0].arguments == ARGUMENTS
    assert [prompt.endswith("</think>\n\n") for prompt in engine.prompts] == [True] * 5


def test_the_reply_to_plain_text_is_not_parsed(engine):
    result = engine.generate("Hi", 200)
    assert (result.content, result.reasoning, result.tool_calls) == (REPLIES["qwen3"], None, ())


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("Hi", {"tools": [TOOL]}, OptionError, "tools needs a prompt that is a list of chat"),
        (HI, {"tools": TOOL}, OptionError, "tools must be a list"),
        (HI, {"tools": [{}]}, PromptError, 'a JSON schema with a "name"'),
        (HI, {"tools": [lambda: 1]}, PromptError, "cannot be described as a tool"),
        (HI, {"chat_template_kwargs": "a"}, OptionError, "chat_template_kwargs must be"),
        (HI, {"continue_final_message": "a"}, OptionError, "continue_final_message must be"),
    ],
)
def test_bad_chat_options_are_named(engine, prompt, options, error, message):
    with pytest.raises(error, match=message):
        engine.generate(prompt, **options)


@pytest.mark.parametrize(
    ("family", "reply", "stop"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm P<|end|><|start|>assistant{final}", "<|"),
        ("mistral_medium_3_5", "[THINK]Hm P[/THINK]", "]"),
        ("gemma4", "<|channel>thought\nHm P<channel|>", "<"),
    ],
)
def test_stop_strings_do_not_match_special_tokens(serve_family, family, reply, stop):
    engine = serve_family(family)
    engine.replies += [reply.format(final="<|channel|>final<|message|>") + "Lima. PS: more"]
    result = engine.generate(HI, 99, stop=[stop, " PS"])
    assert (result.reasoning, result.content, result.stop_string) == ("Hm P", "Lima.", " PS")


def test_markers_that_the_model_only_spells_out_are_text_there_and_back(serve_family, monkeypatch):
    engine = serve_family("gptoss")
    encode = partial(engine.tokenizer.encode, add_special_tokens=False)
    quoted = "It says <|end|><|start|>assistant<|channel|>final<|message|>" + REPLIES["gptoss"]
    tokens = encode("<|channel|>final<|message|>") + [x for c in quoted for x in encode(c)] + [EOS]
    monkeypatch.setattr(Sampler, "choose", lambda *_: tokens.pop(0))
    first = engine.generate(HI, 999, tools=[TOOL])
    assert (first.content, first.reasoning, first.tool_calls) == (quoted, None, ())
    later = engine.explain([*HI, first.message, *HI], tools=[TOOL])
    assert later.cached_tokens == first.prompt_tokens + first.generated_tokens - 1
