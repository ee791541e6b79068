"""Serve MiniLM's sentence embeddings with Ray Serve, which gathers concurrent requests into batches.

serve run examples.ray_serve:application
curl localhost:8000 --json '{"text": "Profile first."}'
"""

import asyncio

import numpy as np
from huggingface_hub import hf_hub_download
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse
from tokenizers import Tokenizer

import mindrt.compat.ray

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 32


@serve.deployment(ray_actor_options={"num_cpus": 1}, max_ongoing_requests=2 * BATCH)
class Embedder:
    def __init__(self, model: str = f"hf://{REPOSITORY}/onnx/model.onnx", tokenizer: str | None = None) -> None:
        self.model = mindrt.compat.ray.load(model)
        self.tokenizer = Tokenizer.from_file(tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()  # to the longest of each batch: no length needs compiling

    @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0.005)
    async def embed(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        run = self.model.submit({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        tokens = (await asyncio.wrap_future(run))["last_hidden_state"]
        sums = (tokens * mask[..., None]).sum(axis=1)
        return list(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    async def __call__(self, request: Request) -> JSONResponse:
        # A bad request is turned away here, since it would fail the whole batch that it joined.
        try:
            text = (await request.json())["text"]
            self.tokenizer.encode(text)
        except (KeyError, TypeError, ValueError):
            return JSONResponse({"error": 'send JSON such as {"text": "a sentence"}'}, status_code=400)
        return JSONResponse({"embedding": (await self.embed(text)).tolist()})


application = Embedder.bind()
