"""The benchmarks' arithmetic. tests/full/bench runs them."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest

from openllm.models.reading import read_architecture
from tools import race
from tools.bench import quality, report
from tools.bench.chart import draw
from tools.bench.laps import in_batches, lead
from tools.bench.limits import prompt_operations
from tools.bench.options import MIXTURE
from tools.bench.peers import leads, still_in_the_race


def laps(**speeds):
    return {name: race.Lap(speed, 0.1) for name, speed in speeds.items()}


def test_the_loads_are_those_that_the_targets_were_set_for():
    assert race.LOADS == {
        "solo": (1, 3, 0, 48, 128),
        "crowd": (16, 32, 0, 96, 64),
        "rag": (8, 16, 900, 24, 32),
        "long": (1, 2, 0, 1800, 16),
    }


def test_the_lead_is_over_the_best_rival_of_each_round():
    rounds = [laps(ours=100, a=50, b=80), laps(ours=90, a=60, b=30), laps(ours=100, a=25)]
    row = lead("lead", rounds, "ours", ["a", "b"], at_least=1.6)
    assert row.value == 1.5
    assert row.figures == {"ours": 100, "a": 50, "b": 55}
    assert row.verdict == "≥ 1.6: MISSED"


def test_a_peer_sits_out_only_if_it_is_hopeless_for_every_mode():
    rivals = {"default": ["f16", "vllm"], "int8": ["q8", "vllm"]}
    assert still_in_the_race(laps(f16=56, q8=87, vllm=23), rivals) == {"default", "int8", "f16", "q8"}
    assert still_in_the_race(laps(f16=17, q8=17, vllm=45), rivals) == {"default", "int8", "vllm"}
    assert still_in_the_race(laps(f16=100, q8=200, vllm=89), rivals) == {"default", "int8", "f16", "q8", "vllm"}


def test_each_peer_has_a_row_and_its_own_target():
    peers = ["llama-server Q8_0", "ik_llama.cpp Q8_0"]
    rounds = [laps(**{"OpenLLM int8": speed, peers[0]: 30, peers[1]: 50}) for speed in (42, 45, 60)]
    rows = list(leads(MIXTURE, "solo", rounds, "OpenLLM int8", peers))
    assert [(row.value, row.verdict) for row in rows] == [(1.5, "≥ 1.4: met"), (0.9, "≥ 1: MISSED")]
    assert rows[0].name.endswith("over llama-server Q8_0 (1.40 to 2.00)")


def test_a_prompt_counts_the_chosen_experts_and_one_row_after_the_last_keys():
    sizes = {"vocab_size": 10, "hidden_size": 8, "intermediate_size": 4, "max_position_embeddings": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_local_experts": 5, "num_experts_per_tok": 2}
    architecture = read_architecture({"model_type": "granitemoe", **sizes, **counts})
    qkv, rest, head = 3 * 8 * 8, 8 * 8 + 5 * 8 + 2 * 3 * 8 * 4, 10 * 8
    assert prompt_operations(architecture, 7) == 2 * (7 * (qkv + rest + qkv) + rest + head)


def test_a_library_that_stops_short_fails():
    with pytest.raises(SystemExit, match="made 381 tokens of 384"):
        in_batches(lambda prompts, num_tokens: num_tokens - 1)(race.LOADS["solo"], "seed")


def test_perplexity_and_divergence():
    windows = np.zeros((2, quality.WINDOW), np.int32)
    windows[:, -quality.NUM_SCORED :] = 1
    reference = np.log(np.full((2, quality.NUM_SCORED, 2), [0.5, 0.5], np.float32))
    found = quality.log_softmax(np.log(np.full_like(reference, [3, 1])))
    expected_kl = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25)
    assert quality.score(iter(found), reference, windows) == pytest.approx((4, expected_kl), rel=1e-5)


def test_a_saved_race_is_drawn(tmp_path):
    row = lead("lead", [laps(**{"OpenLLM int8": 123, "vLLM": 4.5})], "OpenLLM int8", ["vLLM"])
    row.details["load"] = "solo"
    report.save(tmp_path / "race.json", [row], "seed")
    assert report.read(tmp_path / "race.json") == [row]

    draw([row], "A <model>", tmp_path / "race.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "race.svg").getroot().itertext()}
    assert {"OpenLLM int8", "123", "vLLM", "4.5", "A <model>: output tokens a second"} <= texts
