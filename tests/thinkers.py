"""Tiny checkpoints with the marks and the templates of the families that think."""

import json

from tests.checkpoints import CHAT_TEMPLATE, END, VOCABULARY, tiny_checkpoint

OPEN, CLOSE = VOCABULARY, VOCABULARY + 1
TAGS = ["<think>", "</think>"]
_TOOLS = "{{ tools | tojson if tools }}"
_OFF = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_HARMONY = (
    "{% for turn in messages %}<|start|>{{ turn.role }}<|message|>{{ turn.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)
# The family, the added tokens, whether they are special, and the template.
STYLES = {
    "by choice": ("llama", TAGS, False, CHAT_TEMPLATE + _OFF),  # Qwen3, SmolLM3
    "hidden tags": ("llama", [*TAGS, "[TOOL_CALLS]", "[ARGS]"], True, CHAT_TEMPLATE + _OFF),
    "after a line break": (
        "llama",
        TAGS,
        False,
        CHAT_TEMPLATE + "A:{{ '\n<think></think>' if enable_thinking is false }}",
    ),
    "opened": ("qwen3_5_text", TAGS, False, CHAT_TEMPLATE + "{{ '<think>\n' }}"),  # and DeepSeek-R1
    "wrapped": ("llama", TAGS, False, CHAT_TEMPLATE + "{# <response> #}{{ '<think>\n' }}"),  # ERNIE
    "spelled out": ("llama", [], False, CHAT_TEMPLATE + "<think>"),  # OLMo 3
    "gemma": ("gemma4_text", ["<|channel>", "<channel|>"], True, CHAT_TEMPLATE),
    "harmony": ("gpt_oss", ["<|channel|>", "<|message|>", "<|return|>"], True, _HARMONY),
}


def thinker(folder, style="by choice"):
    """The added tokens have ids from VOCABULARY on."""
    family, texts, special, template = STYLES[style]
    end = VOCABULARY + 2 if style == "harmony" else END
    file = tiny_checkpoint(folder, family, eos_token_id=end) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": id, "content": text, "special": special} for id, text in enumerate(texts, VOCABULARY)]
    file.write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TOOLS + template}))
    return folder
