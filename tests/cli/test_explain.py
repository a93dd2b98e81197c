import json
import os

from tests.cli.texts import BODY


def test_explain_shows_where_the_prefix_ends_and_escapes_text(kvboost, folder, prompts):
    code, out, _ = kvboost("explain", "--model", folder, "--prompts", prompts, "--dtype", "float32")
    assert code == 0
    assert "[exact: <s>At ]" in out
    assert "this prompt has: '55'" in out
    assert "[bold]\\x1b[2J" in out
    assert "\x1b" not in out


def test_explain_takes_a_warmed_file(kvboost, folder, tmp_path):
    (tmp_path / "doc").write_text(BODY)
    flags = "--model", folder, "--warm", tmp_path / "doc", "--json"
    explanation = json.loads(kvboost("explain", *flags, BODY + "?")[1])
    assert (explanation["exact"], explanation["cached_tokens"]) == (
        True,
        explanation["prompt_tokens"] - 1,
    )


def test_an_empty_file_to_warm_is_skipped_with_a_notice(kvboost, folder, tmp_path):
    (tmp_path / "doc").write_text(BODY), (tmp_path / "blank").touch()
    files = "--warm", tmp_path / "doc", "--warm", tmp_path / "blank"
    status, _, err = kvboost("explain", "--model", folder, *files, BODY)
    assert (status, "blank is empty" in " ".join(err.split())) == (0, True)


def test_explain_warms_text_from_a_pipe(kvboost, folder):
    read, write = os.pipe()
    os.write(write, BODY.encode()), os.close(write)
    with os.fdopen(read):
        out = kvboost("explain", "--model", folder, "--warm", f"/dev/fd/{read}", "--json", BODY)[1]
    assert json.loads(out)["cached_tokens"] == json.loads(out)["prompt_tokens"] - 1


def test_explain_says_why_cached_text_is_prefilled_again(kvboost, folder, tmp_path):
    (tmp_path / "doc").write_text(BODY[:100])
    prompt = f"{'1' * 300}{BODY[:100]}{'2' * 300}"
    out = kvboost("explain", "--model", folder, "--warm", tmp_path / "doc", prompt)[1]
    assert "100 more tokens are cached, but are prefilled again" in out


def test_explain_warms_a_folder_with_a_file_longer_than_the_context(kvboost, folder, tmp_path):
    (tmp_path / "doc").write_text(BODY * 3)
    flags = "--model", folder, "--max-model-len", 200, "--warm", tmp_path, "--json"
    assert json.loads(kvboost("explain", *flags, BODY[:99] + "?")[1])["cached_tokens"] == 100
