"""Qwen3-Reranker's prompt. Its first release and most conversions state it only in their model cards."""

OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
# A chat template for the turns query and document. A system turn before them is the instruction.
TEMPLATE = OPENING + (
    "<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
ANSWERS = ("yes", "no")  # the score is the first one's share of their probability
