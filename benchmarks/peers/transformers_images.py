"""transformers on images, with torch's kernels in bfloat16 or, given a converted model, with OpenVINO's.

OpenVINO GenAI does not know Idefics3's tower, so optimum-intel drives OpenVINO's runtime in its place.
"""

from typing import Any

import torch
import transformers
from PIL import Image

from .image_timing import Describe, ImageJob, time_images
from .timing import Tokens


def open_model(job: ImageJob) -> Any:
    if not job.model:
        return transformers.AutoModelForImageTextToText.from_pretrained(job.checkpoint, dtype=torch.bfloat16)
    from optimum.intel import OVModelForVisualCausalLM

    from .openvino import properties

    return OVModelForVisualCausalLM.from_pretrained(job.model[0], ov_config=properties(job.threads))


def load(job: ImageJob) -> Describe:
    torch.set_num_threads(job.threads)
    processor, model = transformers.AutoProcessor.from_pretrained(job.checkpoint), open_model(job)
    processor.tokenizer.padding_side = "left"

    def describe(files: list[str], new_tokens: int) -> tuple[Tokens, int]:
        images = [[Image.open(file)] for file in files]
        options = {"padding": True, "add_special_tokens": False, "return_tensors": "pt"}
        inputs = processor(text=[job.prompt] * len(files), images=images, **options)
        with torch.inference_mode():
            rows = model.generate(
                **inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=[-1], use_cache=True
            )
        return rows[:, -new_tokens:].tolist(), int((inputs["input_ids"] == model.config.image_token_id).sum())

    return describe


if __name__ == "__main__":
    time_images(load)
