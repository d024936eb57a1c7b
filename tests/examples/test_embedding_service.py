import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest

from examples import embedding_service
from tests.models import model_of, weights
from tests.plan.plans import one_stage_plan

WORDS = ["[UNK]", "graphs", "fit", "here"]
TABLE = weights(len(WORDS), 3)


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    """Of a service whose embedding is the sum of its words' rows."""
    folder = tmp_path_factory.mktemp("service")
    model = model_of(
        """g (int64[B,L] input_ids, int64[B,L] attention_mask) => (float[B,3] embedding) {
            rows = Gather(table, input_ids)  shares = Cast<to = 1>(attention_mask)
            embedding = Einsum<equation = "blw,bl->bw">(rows, shares)
        }""",
        table=TABLE,
    )
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": words,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    embed = embedding_service.Embedder(one_stage_plan(folder / "plan", model), folder / "tokenizer.json")
    with embedding_service.server_for(embed, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def send(body, path="/v1/embeddings"):
            connection = HTTPConnection(*server.server_address)
            connection.request("POST", path, body)
            with connection.getresponse() as response:
                return response.status, json.load(response)

        yield send
        server.shutdown()


def test_requests_at_once_get_their_own_embeddings(post):
    def ask(count):
        return post(json.dumps({"input": ["graphs " * count, "fit here"]}))

    with ThreadPoolExecutor(4) as pool:
        for count, (status, answer) in enumerate(pool.map(ask, range(1, 13)), 1):
            vectors = [each["embedding"] for each in answer["data"]]
            assert status == 200
            np.testing.assert_allclose(vectors, [count * TABLE[1], TABLE[2] + TABLE[3]], rtol=1e-5)


@pytest.mark.parametrize("body", ["", "{", "[]", '{"input": []}', '{"input": [1]}', '{"input": " "}'])
def test_a_bad_request_is_told_why(post, body):
    status, answer = post(body)
    assert status == 400 and answer["error"]
    assert post('{"input": "fit"}')[0] == 200
