"""llama.cpp through its C interface, with flash attention, and with a shared prefix computed once."""

import llama_cpp as llama
import numpy as np

from .timing import Generate, Job, Tokens, shared_prefix, time_job

PADDING = 256  # a sequence's cache is a multiple of so many tokens


class Context:
    """A loaded model, and a cache with a sequence for each row of a batch."""

    def __init__(self, job: Job) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(job.model.encode(), llama.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp cannot load {job.model}. Delete it, and it will be converted again.")
        longest = max(map(len, job.prompts)) + job.new_tokens
        settings = llama.llama_context_default_params()
        settings.n_seq_max = job.batch
        # In one cache, rows share a prefix's cells but must mask each other's. In separate caches, each has a copy.
        settings.kv_unified = 2 * len(shared_prefix(job.prompts[: job.batch])) > longest
        settings.n_ctx = settings.n_batch = job.batch * (longest + -longest % PADDING)
        settings.n_threads = settings.n_threads_batch = job.threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama.llama_init_from_model(model, settings)
        self._cache = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(settings.n_batch, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def generate(self, prompts: Tokens, new_tokens: int) -> Tokens:
        llama.llama_memory_clear(self._cache, False)
        if prefix := shared_prefix(prompts):
            self._extend({0: prefix})
            for row in range(1, len(prompts)):
                llama.llama_memory_seq_cp(self._cache, 0, row, -1, -1)
        answers = [self._extend({row: prompt[len(prefix) :]}) for row, prompt in enumerate(prompts)]
        for _ in range(new_tokens - 1):
            picks = self._extend({row: answer[-1:] for row, answer in enumerate(answers)})
            for answer, pick in zip(answers, picks, strict=True):
                answer.append(pick)
        return answers

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token after the first."""
        llama.llama_memory_clear(self._cache, False)
        rows = self._logits({0: tokens[:-1]}, of_all=True)
        return [
            float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum()))
            for row, token in zip(rows, tokens[1:], strict=True)
        ]

    def _extend(self, rows: dict[int, list[int]]) -> list[int]:
        """The likeliest next token of each sequence."""
        return [int(logits.argmax()) for logits in self._logits(rows)]

    def _logits(self, rows: dict[int, list[int]], of_all: bool = False) -> list[np.ndarray]:
        """Append tokens to sequences, in one call. Returns views of the logits after each one's last token, or all."""
        batch, at, lasts = self._batch, 0, []
        for row, tokens in rows.items():
            for position, token in enumerate(tokens, llama.llama_memory_seq_pos_max(self._cache, row) + 1):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, of_all
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                at += 1
            batch.logits[at - 1] = True
            lasts.append(at - 1)
        batch.n_tokens = at
        if status := llama.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}.")
        logits = (llama.llama_get_logits_ith(self._context, last) for last in (range(at) if of_all else lasts))
        return [np.ctypeslib.as_array(row, [self._vocabulary]) for row in logits]


def load(job: Job) -> Generate:
    return Context(job).generate


if __name__ == "__main__":
    time_job(load)
