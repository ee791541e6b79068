"""Serve MiniLM from asyncio: `python examples/serve_asyncio.py [PORT]`, then `echo 'A sentence.' | nc localhost PORT`.

Each line that a client sends is answered by one line of JSON: its embedding, or an error. It needs `tokenizers<1`.
"""

import asyncio
import json
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mindrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.model = mindrt.load(f"hf://{REPOSITORY}/onnx/model.onnx", max_pending=64, memory_limit=1 << 30)

    async def embed(self, text: str) -> list[float]:
        ids = np.array([self.tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        # Cancelling this task cancels the run, even if it has started.
        results = await asyncio.wrap_future(self.model.submit(feeds, timeout=5))
        return results["last_hidden_state"][0].mean(axis=0).tolist()

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async for line in reader:
                try:
                    answer = {"embedding": await self.embed(line.decode(errors="replace").strip())}
                except mindrt.MindrtError as error:
                    # OverloadedError and DeadlineExceeded among them. The Model works after each.
                    answer = {"error": type(error).__name__, "message": str(error)}
                writer.write(json.dumps(answer).encode() + b"\n")
                await writer.drain()
        finally:
            writer.close()


async def main(port: str = "8765") -> None:
    embedder = Embedder()
    with embedder.model:
        async with await asyncio.start_server(embedder.converse, "127.0.0.1", int(port)) as server:
            print(f"Listening on 127.0.0.1:{port}")
            await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
