"""Generate text with SmolLM2: `python examples/generate_text.py MODEL.onnx "A question?"`. It needs `tokenizers`.

The file is any export of it that takes and returns its cache, such as `python -m benchmarks.zoo smollm2` makes.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mindrt

_, path, question = sys.argv
tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
model = mindrt.load(path)

# Each layer's keys and values stay in the state, where every step appends to them.
follows = {name: name.replace("past_key_values", "present") for name in model.inputs if name.startswith("past")}
state = model.new_state(follows, initial=dict.fromkeys(follows, np.zeros((1, 3, 0, 64), np.float32)))

tokens = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
seen = 0
for _ in range(200):
    feeds = {"input_ids": [tokens[seen:]], "position_ids": [[*range(seen, len(tokens))]]}
    logits = model.run({**feeds, "attention_mask": np.ones((1, len(tokens)), np.int64)}, state=state)["logits"]
    seen = len(tokens)
    tokens.append(int(logits[0, -1].argmax()))
    if tokens[-1] == tokenizer.token_to_id("<|im_end|>"):
        break
    print(tokenizer.decode(tokens[-1:]), end="", flush=True)
print()
