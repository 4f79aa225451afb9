"""llama.cpp's log-probabilities of a job's prompts. The job comes as JSON on standard input, and they leave as JSON."""

import json
import sys

from .llamacpp import Context
from .timing import Job

if __name__ == "__main__":
    job = Job(**json.load(sys.stdin))
    print(json.dumps(list(map(Context(job).logprobs, job.prompts))))
