"""Trains a small EAGLE-3 head in torch on a model's own samples, and reports how its drafts fare here on new ones.

A miswired head changes no answer, so only acceptance shows the wiring. The control reads the wrong layers.

python -m benchmarks.heads
python -m benchmarks.heads --model FOLDER --texts 256 --steps 300
"""

import argparse
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from paddlewheel.models.settings import ModelSettings
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.runner.engine.load import load_runner
from paddlewheel.runner.engine.request import Request, SamplingParams
from paddlewheel.runner.engine.settings import CacheSettings, LoggingSettings, PrefillSettings, SchedulerSettings
from paddlewheel.runner.speculation import SpeculationSettings

PROMPT, LENGTH, BATCH, MOST_OUTPUTS = 4, 48, 8, 2048


class Eagle(nn.Module):
    """Its tensors have the published names."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, layer = config.hidden_size, LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * width, getattr(layer.self_attn, name).out_features, False))
        layer.hidden_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.midlayer, self.rotary = layer, LlamaRotaryEmbedding(config)
        self.fc, self.norm = nn.Linear(3 * width, width, False), nn.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, False)

    def forward(self, embedded: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        layer, positions = self.midlayer, torch.arange(states.shape[1])[None]
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], -1)
        x = states + layer.self_attn(both, self.rotary(both, positions), None)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.lm_head(self.norm(x)), x


def answer(model: str, numbers: range, temperature: float, head: Path | None = None) -> tuple[list[list[int]], str]:
    """Texts that go on from random tokens, and the acceptance at each position of a draft."""
    drafts = head and SpeculationSettings("heads", adaptive=False, models=[str(head)])
    sections = ModelSettings(model, max_length=2 * LENGTH), SchedulerSettings(), CacheSettings(), PrefillSettings()
    runner, texts = load_runner(CpuBackend(), *sections, drafts, LoggingSettings()), {}
    for number in numbers:
        texts[number] = random.Random(number).choices(range(35, 250), k=PROMPT)
        sampling = SamplingParams(max_tokens=LENGTH - PROMPT, temperature=temperature, ignore_eos=True)
        runner.add(Request(number, texts[number][:], sampling))
    while runner.busy:
        for result in runner.step():
            texts[result.id] += result.token_ids
    rates = " ".join(f"{place.accepted / place.drafted:.0%}" for place in runner.statistics.by_position)
    return list(texts.values()), f"accepted by position {rates}, {runner.statistics.tokens_per_step:.2f} tokens a step"


def train(model: str, texts: torch.Tensor, steps: int, folder: Path) -> dict:
    """On the target's odds for the next two guesses, of which the second reads the head's own states."""
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    own, count = target.config, target.config.num_hidden_layers
    outputs = min(own.vocab_size * 7 // 8, MOST_OUTPUTS)
    kept = texts.flatten().bincount(minlength=own.vocab_size).topk(outputs).indices.sort().values
    shared = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    keys = {key: getattr(own, key) for key in shared} | {"num_hidden_layers": 1, "draft_vocab_size": outputs}
    head, batches = Eagle(LlamaConfig(**keys, attn_implementation="sdpa")), []
    for tokens in texts.split(BATCH):
        hidden = target.model(tokens, output_hidden_states=True).hidden_states
        odds = (hidden[-1] @ target.lm_head.weight[kept].T).softmax(-1)
        batches.append((hidden[0], torch.cat([hidden[2], hidden[count // 2], hidden[count - 3]], -1), odds))
    optimizer = torch.optim.AdamW(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.08 / own.hidden_size**0.5, total_steps=steps)
    for step in range(steps):
        embedded, tapped, odds = batches[step % len(batches)]
        states, loss = head.fc(tapped), 0
        for shift in (1, 2):
            logits, states = head(embedded[:, shift:], states[:, :-1])
            loss += nn.functional.cross_entropy(logits.flatten(0, 1), odds[:, shift:].flatten(0, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    save_file(head.state_dict() | {"d2t": kept - torch.arange(outputs)}, folder / "model.safetensors")
    return keys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of 8 layers or more")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    torch.manual_seed(0)
    texts, unseen = answer(args.model, range(args.texts), 0.7)[0], range(args.texts, args.texts + 16)
    with TemporaryDirectory() as name:
        folder = Path(name)
        config = train(args.model, torch.tensor(texts), args.steps, folder)
        for temperature in (0.0, 0.7):
            plain = answer(args.model, unseen, temperature)[0]
            for label, keys in (("head", {}), ("control", {"eagle_aux_hidden_state_layer_ids": [0, 0, 1]})):
                (folder / "config.json").write_text(json.dumps(config | keys))
                drafted, figures = answer(args.model, unseen, temperature, folder)
                print(f"temperature {temperature}, {label}: {figures}, same tokens: {drafted == plain}", flush=True)


if __name__ == "__main__":
    main()
