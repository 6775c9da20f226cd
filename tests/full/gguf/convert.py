"""`python convert.py LLAMA_CPP`: llama.cpp's converter, for one job on each line of the input.

It has a process to itself since it needs its own `gguf` package. Random checkpoints have no tokenizer that it knows, so
a file has either weights or a vocabulary, unless the job asks for both or gives the tokens.
"""

import json
import sys
import traceback
from pathlib import Path

_MISREAD = ("qwen4_moe_text", "nemotron_h")
"""transformers gives these configs other words and further fields, at which the converter writes a broken file."""


def keep_published_configs():
    import conversion

    load = conversion.ModelBase.load_hparams

    def load_hparams(folder, is_mistral_format):
        stored = json.loads((folder / "config.json").read_bytes())
        return stored if stored["model_type"] in _MISREAD else load(folder, is_mistral_format)

    conversion.ModelBase.load_hparams = staticmethod(load_hparams)


def write_tokens(writer, tokens):
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)


def convert(folder, file, kind, options):
    import conversion
    import gguf

    stored = conversion.ModelBase.load_hparams(Path(folder), False)
    if options.pop("mmproj", False):
        name = conversion.get_model_architecture(stored, conversion.ModelType.MMPROJ)
        conversion.get_model_class(name, mmproj=True)(Path(folder), gguf.LlamaFileType[kind], Path(file)).write()
        return
    with_vocabulary, tokens = options.pop("with_vocabulary", False), options.pop("tokens", None)
    converter = conversion.get_model_class(conversion.get_model_architecture(stored, conversion.ModelType.TEXT))
    if converter.supports_mtp_export:
        converter.no_mtp = True
    if gguf.MODEL_TENSOR.FFN_GATE_UP_EXP not in gguf.MODEL_TENSORS[converter.model_arch]:
        options.pop("fuse_gate_up_exps", None)
    only_vocabulary = options.pop("only_vocabulary", False)
    model = converter(Path(folder), gguf.LlamaFileType[kind], Path(file), eager=not only_vocabulary, **options)
    if only_vocabulary:
        model.write_vocab()
        return
    if not with_vocabulary:
        getattr(model, "impl", model).set_vocab = lambda: tokens and write_tokens(model.gguf_writer, tokens)
    model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    answers, sys.stdout = sys.stdout, sys.stderr
    keep_published_configs()
    for line in sys.stdin:
        try:
            convert(*json.loads(line))
            failure = None
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)
