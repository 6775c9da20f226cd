"""lm-evaluation-harness scores the model alike through our server and through transformers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.models import SMOLLM, checkpoint
from tests.support.server import ServerProcess

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of soup", "Tokyo"]),
    ("Water freezes at zero degrees", ["Celsius", "below the moon"]),
    ("Once upon a", ["time", "tíme 😊", "mattress,\nthey slept"]),
    ("1, 2, 3, " * 30 + "1, 2,", ["3", "4"]),
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0, "metric": "acc"},
    "score": {"output_type": "loglikelihood_rolling", "doc_to_target": "question", "metric": "word_perplexity"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{ choices[0] }}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric": "exact_match",
    },
}
# `datasets` reports each use, of local files too, unless it is told not to.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": text, "choices": choices}) + "\n" for text, choices in QUESTIONS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        config = {"task": name, **source, "doc_to_text": "question", **task}
        config["metric_list"] = [{"metric": config.pop("metric")}]
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return folder


def evaluate(tasks, backend, **arguments):
    """The answer to each of the harness's requests, by task."""
    output = tasks / backend
    command = [sys.executable, "-m", "lm_eval", "run", "--model", backend, "--device", "cpu", "--batch_size", "4"]
    command += ["--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())]
    command += ["--include_path", tasks, "--tasks", ",".join(TASKS), "--output_path", output, "--log_samples"]
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(tasks / "cache")}
    done = subprocess.run(command, cwd=tasks, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    answers = {}
    for name in TASKS:
        (samples,) = output.rglob(f"samples_{name}_*.jsonl")
        with samples.open(encoding="utf-8") as lines:
            answers[name] = [answer for line in lines for answer in json.loads(line)["filtered_resps"]]
    return answers


@pytest.fixture(scope="module")
def expected(tasks):
    return evaluate(tasks, "hf", pretrained=checkpoint(SMOLLM), dtype="float32")


@pytest.fixture(scope="module")
def found(tasks):
    with ServerProcess(SMOLLM, kv_cache_dtype="float32") as server:
        url = f"{server.address}/v1/completions"
        return evaluate(tasks, "local-completions", model=SMOLLM, base_url=url, tokenizer=checkpoint(SMOLLM))


def test_choices_have_the_same_log_likelihoods(found, expected):
    (our_scores, our_greedy), (scores, greedy) = (zip(*side["choose"], strict=True) for side in (found, expected))
    assert len(scores) == sum(len(choices) for _, choices in QUESTIONS)
    assert list(map(float, our_scores)) == pytest.approx(list(map(float, scores)), abs=1e-3)
    assert our_greedy == greedy and len(set(greedy)) == 2


def test_whole_texts_have_the_same_log_likelihoods(found, expected):
    assert len(found["score"]) == len(QUESTIONS)
    # The longest is a sum over hundreds of tokens, each with float32's rounding.
    assert list(map(float, found["score"])) == pytest.approx(list(map(float, expected["score"])), abs=5e-3)


def test_greedy_answers_are_the_same(found, expected):
    assert found["write"] == expected["write"] and any(found["write"])
