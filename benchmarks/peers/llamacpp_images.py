"""llama.cpp on images, through its multimodal library. Prompts go one by one, and their answers in one batch."""

from ctypes import byref

import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd

from .image_timing import Describe, ImageJob, time_images
from .llamacpp_context import Context
from .timing import Tokens

CELLS = 2048  # for each sequence
CHUNK = 512


def load(job: ImageJob) -> Describe:
    decoder, tower = job.model
    context = Context(decoder, job.threads, len(job.files), len(job.files) * CELLS, unified=False)
    settings = mtmd.mtmd_context_params_default()
    settings.use_gpu, settings.n_threads = False, job.threads
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    eyes = mtmd.mtmd_init_from_file(tower.encode(), llama.llama_get_model(context.handle), settings)
    prompt = job.prompt.encode().replace(job.marker.encode(), mtmd.mtmd_default_marker())
    text = mtmd.mtmd_input_text(prompt, len(prompt), add_special=False, parse_special=True)

    def read(file: str, sequence: int) -> int:
        """Compute the prompt with this image, and return the image's positions."""
        chunks, bitmap = (
            mtmd.mtmd_input_chunks_init(),
            mtmd.mtmd_helper_bitmap_init_from_file(eyes, file.encode(), False),
        )
        status = mtmd.mtmd_tokenize(eyes, chunks, byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
        end = llama.llama_pos()
        if status or mtmd.mtmd_helper_eval_chunks(eyes, context.handle, chunks, 0, sequence, CHUNK, True, byref(end)):
            raise SystemExit(f"llama.cpp cannot compute the prompt with {file}.")
        parts = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))]
        images = [part for part in parts if mtmd.mtmd_input_chunk_get_type(part) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE]
        return sum(map(mtmd.mtmd_input_chunk_get_n_tokens, images))

    def describe(files: list[str], new_tokens: int) -> tuple[Tokens, int]:
        context.clear()
        answers, image_tokens = [], 0
        for sequence, file in enumerate(files):
            image_tokens += read(file, sequence)
            answers.append([int(context.logits(-1).argmax())])
        for _ in range(new_tokens - 1):
            indices = context.extend({row: answer[-1:] for row, answer in enumerate(answers)})
            for answer, index in zip(answers, indices, strict=True):
                answer.append(int(context.logits(index).argmax()))
        return answers, image_tokens

    return describe


if __name__ == "__main__":
    time_images(load)
