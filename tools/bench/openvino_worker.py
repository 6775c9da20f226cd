"""Runs in OpenVINO GenAI's own environment. For each batch on standard input, it prints how many tokens it made."""

import json
import sys


def main(gguf: str) -> None:
    # OpenVINO reports usage through this package, and does without it if the import fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from openvino_genai import GenerationConfig, LLMPipeline

    pipeline = LLMPipeline(gguf, "CPU")
    for line in sys.stdin:
        request = json.loads(line)
        config = GenerationConfig(do_sample=True, ignore_eos=True, apply_chat_template=False, **request["sampling"])
        result = pipeline.generate(request["prompts"], config)
        print("made", result.perf_metrics.get_num_generated_tokens(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
