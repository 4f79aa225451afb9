"""What transformers makes of a prompt with images, and what we do."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from paddlewheel.runner.settings.model import ModelSettings
from tests.models.oracle import TOP, Answers
from tests.runners import request, run

_PROCESSORS = {  # by model_type: the processor, and the one for its images
    "idefics3": ("Idefics3", "Idefics3"),
    "smolvlm": ("SmolVLM", "SmolVLM"),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("Qwen3VL", "Qwen2VL")),
    "paddleocr_vl": ("PaddleOCRVL", "PaddleOCRVL"),
    "gemma3": ("Gemma3", "Gemma3"),
    "gemma4": ("Gemma4", "Gemma4"),
}


def image_processor(family, folder=None, **settings):
    import transformers

    kind = getattr(transformers, f"{_PROCESSORS[family][1]}ImageProcessorPil")
    return kind.from_pretrained(folder, **settings) if folder else kind(**settings)


def processor(folder, **settings):
    """Without the parts for video and audio, which need torchvision and num2words. `settings` are for images."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    family, tower = config.model_type, config.vision_config
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    for name in ("image", "boi", "eoi"):
        if (id := getattr(config, f"{name}_token_id", None)) is not None:
            vars(tokenizer).update({f"{name}_token": tokenizer.convert_ids_to_tokens(id), f"{name}_token_id": id})
    parts = {"image_processor": image_processor(family, folder, **settings), "tokenizer": tokenizer}
    if family in ("idefics3", "smolvlm"):
        parts["image_seq_len"] = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
    if family == "gemma3":
        parts["image_seq_length"] = config.mm_tokens_per_image
    if family == "gemma4":
        vars(tokenizer).update(boa_token="<a>", eoa_token="</a>")
        parts["feature_extractor"] = None
    if family.startswith(("qwen", "smolvlm", "gemma4")):
        parts["video_processor"] = None
    with (
        patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return getattr(transformers, f"{_PROCESSORS[family][0]}Processor")(**parts)


def transformers_answers(folder, rows, steps, **settings):
    """For (text, images) rows: the prompts' tokens, and greedy `Answers` in float32 that go on past end tokens."""
    import torch
    import transformers

    kind, prepare = transformers.AutoModelForImageTextToText, processor(folder, **settings)
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": steps, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompts, logits = [], []
    for text, images in rows:
        inputs = prepare(text=[text], images=[images] if images else None, padding=False, return_tensors="pt")
        prompts.append(inputs["input_ids"][0].tolist())
        logits.append(torch.cat(model.generate(**inputs, **options, use_cache=True).logits))
    best = torch.stack(logits).log_softmax(-1).topk(TOP)
    return prompts, Answers(best.indices[..., 0].numpy(), best.values[..., 0].numpy(), best.values.numpy())


def our_requests(folder, rows, steps, image_tokens=None):
    from tokenizers import Tokenizer

    vision = ModelSettings(str(folder), image_tokens=image_tokens, sees_images=True).open().vision
    tokenizer, requests = Tokenizer.from_file(f"{folder}/tokenizer.json"), []
    for number, (text, images) in enumerate(rows):
        cuts, (first, *rest) = list(map(vision.cut, images)), text.split(vision.marker)
        prompt = tokenizer.encode(first + "".join(own + after for (_, own), after in zip(cuts, rest, strict=True))).ids
        asked = request(number, prompt, max_tokens=steps, ignore_eos=True, logprobs=True, top_logprobs=TOP)
        requests.append(replace(asked, tiles=tuple(tile for tiles, _ in cuts for tile in tiles)))
    return requests


def our_answers(runner, requests):
    results = run(runner, requests)
    assert [result.error for result in results if result.error] == []
    tops = [[[entry.logprob for entry in top] for top in result.top_logprobs] for result in results]
    return Answers(
        np.array([it.token_ids for it in results]), np.array([it.logprobs for it in results]), np.array(tops)
    )
