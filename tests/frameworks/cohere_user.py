"""What users of Cohere's client and of LlamaIndex's reranker do. It runs in the frameworks' environment."""

import os

import cohere
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.postprocessor.cohere_rerank import CohereRerank

PLACE = {"base_url": os.environ["SERVER_URL"], "api_key": os.environ["OPENAI_API_KEY"]}
QUERY = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow. " * 300, "Paris is the capital of France.", "Berlin is in Germany."]

client = cohere.ClientV2(**PLACE)
best, second = client.rerank(model="rerank", query=QUERY, documents=DOCUMENTS, top_n=2).results
assert (best.index, best.relevance_score > 0.9 > second.relevance_score) == (1, True), best
try:
    client.rerank(model="absent", query=QUERY, documents=DOCUMENTS)
    raise AssertionError("an unknown model was taken")
except cohere.NotFoundError as error:
    assert "absent" in error.body["message"], error

nodes = [NodeWithScore(node=TextNode(text=text)) for text in DOCUMENTS]
(node,) = CohereRerank(model="rerank", top_n=1, **PLACE).postprocess_nodes(nodes, query_str=QUERY)
assert node.text == DOCUMENTS[1], node
