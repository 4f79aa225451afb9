"""Serves sentence-transformers inside the peers' environment: a line of texts in, a line of seconds and results out.

python -m benchmarks.peers.embedder MODEL torch|onnx THREADS BATCH embedding|score
"""

import json
import sys
from time import perf_counter


def main() -> None:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    name, backend, threads, batch, field = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr  # the libraries print as they export
    torch.set_num_threads(int(threads))
    options = {"dtype": "float32"}  # otherwise it is that of the checkpoint
    if backend == "onnx":
        import onnxruntime

        session = onnxruntime.SessionOptions()
        session.intra_op_num_threads = int(threads)
        options = {"session_options": session, "provider": "CPUExecutionProvider"}
    model = (CrossEncoder if field == "score" else SentenceTransformer)(
        name, device="cpu", backend=backend, model_kwargs=options
    )
    run = model.predict if field == "score" else model.encode
    for texts in map(json.loads, sys.stdin):
        began = perf_counter()
        results = run(texts, batch_size=int(batch))
        print(json.dumps([perf_counter() - began, results.tolist()]), file=answers, flush=True)


if __name__ == "__main__":
    main()
