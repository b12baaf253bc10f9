"""lm-evaluation-harness scores local tasks with the server's tokenizer. It runs in the frameworks' environment."""

import json
import os
from pathlib import Path

import lm_eval

CITIES = ["Paris", "Rome", "Tokyo"]
ROWS = [{"land": land, "city": city} for land, city in zip(["France", "Italy", "Japan"], CITIES, strict=True)]
(data := Path(os.environ["HF_HOME"], "capitals.jsonl")).write_text("\n".join(map(json.dumps, ROWS)))
TASK = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(data)}},
    "test_split": "test",
    "doc_to_text": "The capital of {{land}} is",
    "doc_to_target": "city",
}
CONTAINS = {"metric": lambda references, predictions: float(references[0] in predictions[0]), "aggregation": "mean"}
tasks = [
    TASK | {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": CITIES},
    TASK | {"task": "predict", "output_type": "loglikelihood_rolling", "doc_to_target": "{{city}} is in {{land}}."},
    TASK
    | {"task": "write", "output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 20}}
    | {"metric_list": [CONTAINS | {"higher_is_better": True}]},
]
place = {"base_url": f"{os.environ['OPENAI_BASE_URL']}/completions", "auth_token": os.environ["OPENAI_API_KEY"]}
results = lm_eval.simple_evaluate("local-completions", place | {"model": "chat"}, tasks, bootstrap_iters=0)["results"]
assert results["choose"]["acc,none"] == 1, results
assert 0.5 < results["predict"]["bits_per_byte,none"] < 3, results
assert results["write"]["<lambda>,none"] > 0.5, results
