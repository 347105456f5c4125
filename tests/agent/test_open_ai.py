"""OpenAI's own client, at its defaults, against a real agent."""

import numpy as np
import openai
import pytest

import edgefleet
from tests.builder.text_models import sentence, text_project
from tests.support.releases import MODEL


@pytest.fixture(scope="module")
def client(serving, tmp_path_factory):
    (site, agent), folder = serving, tmp_path_factory.mktemp("embedding")
    spec = text_project(folder, "embedding", name="notes", version="1", labels=None, data=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", str(folder / "cache"))
        edgefleet.build(spec, ["cpu"], folder / "release")
    site.client.publish(folder / "release")
    assert site.roll_out("1", model="notes")["state"] == "completed"
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="none") as client:
        yield client


def test_models_are_listed_for_it_and_stay_by_name_for_others(client, serving):
    assert {it.id: it.task for it in client.models.list()} == {
        MODEL: "classification",
        "notes": "embedding",
    }
    assert client.models.retrieve("notes").version == "1"
    agent = serving[1]
    assert agent.http.get(f"{agent.url}/v1/models").json().keys() == {MODEL, "notes"}


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_those_of_predict(client, serving, options):
    texts = [sentence(1), sentence(2)]
    reply = client.embeddings.create(model="notes", input=texts, **options)
    for text, got in zip(texts, reply.data, strict=True):
        own = serving[1].post(None, "notes", json={"text": text}).json()["embedding"]
        np.testing.assert_allclose(got.embedding, own, atol=1e-6)
    assert reply.usage.total_tokens == sum(len(it.split()) + 1 for it in texts)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"model": "nothing"}, openai.NotFoundError, "has no model"),
        ({"model": MODEL}, openai.BadRequestError, "for classification of pictures"),
        ({"input": [[1, 2]]}, openai.BadRequestError, "texts and not tokens"),
        ({"dimensions": 3}, openai.BadRequestError, "gives 64 dimensions"),
    ],
)
def test_its_errors_are_raised_as_it_expects(client, changes, kind, words):
    with pytest.raises(kind, match=words) as caught:
        client.embeddings.create(**{"model": "notes", "input": "fine"} | changes)
    assert caught.value.type == "invalid_request_error"
    assert caught.value.code == ("model_not_found" if kind is openai.NotFoundError else "bad_input")
