"""Rank sentences against a query with MiniLM: `python examples/demo.py ["query" ["sentence" ...]]`.

Each sentence runs at its own length. The model is compiled once, for all of them. It needs `tokenizers<1`.
"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mindrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my program run faster?"
SENTENCES = [
    "Profile first.",
    "The cat slept on the windowsill all afternoon.",
    "Caching results and removing needless copies will speed up most code.",
    "She runs five kilometres every morning, and is training for her first marathon in the spring.",
    "Bread needs flour, water, salt and time.",
    "A compiler that fuses neighbouring loops reads each array once, which improves the performance of software that "
    "spends its time waiting for memory.",
]


def embed(model: mindrt.Model, ids: list[int]) -> np.ndarray:
    """The mean of the tokens' vectors, at unit length."""
    tokens = np.array([ids])
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    mean = model.run(feeds)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main(query: str = QUERY, *sentences: str) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    model = mindrt.load(f"hf://{REPOSITORY}/onnx/model.onnx")
    wanted = embed(model, tokenizer.encode(query).ids)
    compiled = model.stats().compiles

    rows = []
    for sentence in sentences or SENTENCES:
        ids = tokenizer.encode(sentence).ids
        start = time.perf_counter()
        score = embed(model, ids) @ wanted
        rows.append((score, len(ids), 1e3 * (time.perf_counter() - start), sentence))

    print(f"\n{query}\n\nscore  tokens     ms  sentence")
    for score, length, milliseconds, sentence in sorted(rows, reverse=True):
        print(f"{score:5.2f}  {length:6}  {milliseconds:5.1f}  {sentence}")
    print(f"\nCompilations for these lengths: {model.stats().compiles - compiled}")


if __name__ == "__main__":
    main(*sys.argv[1:])
