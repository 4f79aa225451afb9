"""OpenVINO GenAI, with continuous batching and prefix caching."""

import numpy as np
import openvino
import openvino_genai

from .timing import Generate, Job, Tokens, shared_prefix, time_job

BLOCK = 32  # tokens in a block of its cache on a CPU


def load(job: Job) -> Generate:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_seqs = job.batch
    scheduler.max_num_batched_tokens = 512
    scheduler.num_kv_blocks = sum((len(prompt) + job.new_tokens) // BLOCK + 2 for prompt in job.prompts)
    threads = {"INFERENCE_NUM_THREADS": job.threads, "ENABLE_HYPER_THREADING": True}  # or it uses one for each core
    pipeline = openvino_genai.ContinuousBatchingPipeline(job.model, scheduler, "CPU", threads)

    def answer(prompts: Tokens, new_tokens: int) -> Tokens:
        greedy = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return [result.m_generation_ids[0] for result in pipeline.generate(inputs, [greedy] * len(inputs))]

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        # A request finds only the blocks that were cached before it arrived, so the prefix goes ahead by itself.
        if len(prefix := shared_prefix(prompts)) >= BLOCK:
            answer([prefix], 1)
        return answer(prompts, new_tokens)

    return generate


if __name__ == "__main__":
    time_job(load)
