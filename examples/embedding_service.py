"""Sentence embeddings over HTTP, from one session that all requests share. It listens on loopback only.

graphfit demo -o demo.plan
python examples/embedding_service.py demo.plan
curl localhost:8000/v1/embeddings -d '{"input": ["A first text.", "A second."]}'
"""

import argparse
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from tokenizers import Tokenizer

import graphfit

MAX_BYTES, MAX_TEXTS = 1 << 20, 256


class Embedder:
    """For a plan whose first output is the embedding, as `tune --pool mean --normalize` makes it."""

    def __init__(self, plan, tokenizer_file):
        self.session = graphfit.load(plan)  # Or onnxruntime.InferenceSession: nothing below would change.
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokenizer.padding = None
        self.encode = tokenizer.compile().encode

    def __call__(self, texts):
        rows = [self.encode(text).ids for text in texts]
        ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        # There is no need to sort by length: the plan trims the padding, where that is faster.
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return self.session.run(None, {port.name: arrays[port.name] for port in self.session.get_inputs()})[0]


class Handler(BaseHTTPRequestHandler):
    def texts(self):
        if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MAX_BYTES:
            raise ValueError(f"the body must have 1 to {MAX_BYTES} bytes")
        body = json.loads(self.rfile.read(size))
        texts = body.get("input") if isinstance(body, dict) else None
        texts = [texts] if isinstance(texts, str) else texts
        is_list = isinstance(texts, list) and 0 < len(texts) <= MAX_TEXTS
        if not (is_list and all(isinstance(text, str) and text.strip().encode() for text in texts)):
            raise ValueError(f'"input" must be a text that is not empty, or a list of 1 to {MAX_TEXTS} such')
        return texts

    def do_POST(self):
        if self.path != "/v1/embeddings":
            return self.answer(HTTPStatus.NOT_FOUND, error="Send texts to /v1/embeddings.")
        try:
            vectors = self.server.embed(self.texts())
        except (ValueError, graphfit.EngineError) as error:  # The second: a text too long for the model.
            return self.answer(HTTPStatus.BAD_REQUEST, error=str(error))
        self.answer(
            HTTPStatus.OK, data=[{"index": i, "embedding": v} for i, v in enumerate(vectors.tolist())]
        )

    def answer(self, status, **content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def server_for(embed, port):
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.embed = embed
    return server


def demo_tokenizer():
    """As `graphfit demo` left it in the cache. The service itself contacts nobody."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "tokenizer.json"), str):
        raise SystemExit("Error: Run `graphfit demo` first, or give your model's --tokenizer.")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plan")
    parser.add_argument("--tokenizer", metavar="tokenizer.json", help="default: that of the demo's model")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    with server_for(Embedder(options.plan, options.tokenizer or demo_tokenizer()), options.port) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}/v1/embeddings", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    try:
        main()
    except graphfit.GraphfitError as error:
        raise SystemExit(f"Error: {error}") from None
