"""How each byte-level vocabulary splits text into words, by the name that a GGUF file gives it.

Each pattern of a name cuts further the pieces that the one before it left.
"""

CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)"
# llama.cpp knows the case of ASCII letters only. Any other letter counts as both.
UPPER, LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
CASED = rf"{LEAD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)"
CJK = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
FINNISH = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


def _gpt4(number: str, word: str = r"\p{L}+", symbols: str = SYMBOLS + r"[\r\n]*") -> str:
    return f"{CONTRACTION}|{LEAD}{word}|{number}|{symbols}|{SPACES}"


_ROWS = {
    "default": (r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"),
    "falcon": (r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": (GPT2,),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (DIGIT, GPT2),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": (_gpt4(DIGITS),),
    "dbrx smaug-bpe chatglm-bpe glm4 glm5": (_gpt4(DIGITS),),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez": (_gpt4(DIGIT),),
    "stablelm2 hunyuan solar-open grok-2": (_gpt4(DIGIT),),
    "qwen35": (_gpt4(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),),
    "seed-coder": (_gpt4(DIGIT, symbols=SYMBOLS),),
    "minicpm5": (DIGITS, _gpt4(r"\p{N}+")),
    "tekken pixtral": (rf"{CASED}|{DIGIT}|{SYMBOLS}[\r\n/]*|{SPACES}",),
    "gpt-4o llama4 kanana2 talkie minimax-m2": (
        rf"{CASED}(?:{CONTRACTION})?|{DIGITS}|{SYMBOLS}[\r\n/]*|{SPACES}",
    ),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT),
    "deepseek-llm": (
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10c7-\u10ff\u2d00-\u2d2f\x{1d400}-\x{1dfff}]]+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
        r"\s+\z",
        CJK,
        r"\p{N}+",
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": (
        DIGITS,
        r"[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + SPACES,
    ),
    "bloom poro-chat gpt3-finnish": (FINNISH,),
    "viking": (FINNISH, DIGIT),
}
PATTERNS = {name: patterns for names, patterns in _ROWS.items() for name in names.split()}

# These start a text with the BOS token, unless the file says otherwise.
ADDS_BOS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano"}
ADDS_BOS |= {"lfm2", "tekken", "pixtral"}
# These take a word that is in the vocabulary as one token, whatever the merges would make of it.
IGNORES_MERGES = ADDS_BOS | {"glm4", "glm5", "minicpm5"}
