"""`python convert.py LLAMA_CPP`: llama.cpp's converter, for one job on each line of the input.

It has a process to itself since it needs its own `gguf` package. Random checkpoints have no tokenizer that it knows, so
the vocabulary is left out.
"""

import json
import sys
import traceback
from pathlib import Path


def convert(folder, file, kind, options):
    import conversion
    import gguf

    stored = conversion.ModelBase.load_hparams(Path(folder), False)
    converter = conversion.get_model_class(conversion.get_model_architecture(stored, conversion.ModelType.TEXT))
    if converter.supports_mtp_export:
        converter.no_mtp = True
    model = converter(Path(folder), gguf.LlamaFileType[kind], Path(file), eager=True, **options)
    getattr(model, "impl", model).set_vocab = lambda: None
    model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            convert(*json.loads(line))
            failure = None
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)
