"""What the tests of `output.reuse` share."""

import random

# With so many stop tokens, about half of the tiny model's answers end within six tokens.
SAMPLED = {"sampling__temperature": 1.0, "sampling__n": 2, "sampling__stop_token_ids": list(range(10, 40))}


def fresh(jobs, rows=None, **settings):
    """The bytes of a job that reuses nothing."""
    jobs.run(rows, out=jobs.folder / "fresh", **settings | {"output__overwrite": True})
    return jobs.bytes(jobs.folder / "fresh")


def edited(rows, count):
    """The rows with `count` of them edited, as many deleted and as many added, and the ids of the first two kinds."""
    rng = random.Random(0)
    chosen = rng.sample([row["id"] for row in rows], 2 * count)
    rows = [
        row | {"prompt": "edited"} if row["id"] in chosen else row for row in rows if row["id"] not in chosen[:count]
    ]
    for number in range(count):
        rows.insert(rng.randrange(len(rows)), {"id": f"new{number}", "prompt": f"added {number}"})
    return rows, set(chosen)


def missing_tokens(results, known):
    """How many tokens of `results` are in none of the `known` results."""
    longest = sorted(known, key=lambda result: len(result["token_ids"]))
    have = {(result["id"], result["sample"]): len(result["token_ids"]) for result in longest}
    return sum(max(0, len(it["token_ids"]) - have.get((it["id"], it["sample"]), 0)) for it in results)
