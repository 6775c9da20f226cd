"""Load a checkpoint as an unmodified transformers model."""

import contextlib
import copy
import inspect
import logging
import math
import pickle
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from openllm.machine.cpus import usable_cpus
from openllm.machine.memory import available_memory, check_room_for_weights
from openllm.models.image_types import ONLY_WITH_IMAGES, WRITE_NO_REPLY
from openllm.patches import stop_bitsandbytes_repacking
from openllm.runners.pytorch.devices import choose_dtype, gpu_allowance, select_gpus, visible_gpus
from openllm.runners.pytorch.hub_kernels import built_in_implementations, check_loader_options, hub_kernels_allowed
from openllm.runners.pytorch.limits import context_length
from openllm.runners.pytorch.weights import held_bytes, stays_quantized, stored_quantization, unmap
from openllm.store.folders import is_gguf
from openllm.weights.gguf.file import GgufFile
from openllm.weights.quantized_config import AT_LOAD, METHODS, Quantization, check_quantize, checkpoint_method
from openllm.weights.tensor_files import stored_bytes
from openllm_core.backend import ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import MissingDependencyError, ModelLoadError, OpenLLMException, UnsupportedError
from openllm_core.imports import import_optional, pip_install
from openllm_core.json_files import clean_folder, read_json

logger = logging.getLogger("openllm")


def load_transformers_model(spec: ModelSpec, *, with_tower: bool = False) -> PreTrainedModel:
    """The model on its devices, ready for inference. `spec.loader_kwargs` win over what we would choose.

    Some vision models have a class for their text alone, which is taken unless `with_tower`.
    """
    torch.set_num_threads(spec.engine.threads or usable_cpus())
    gpus = select_gpus(spec.engine.device, visible_gpus())
    if not spec.trust_remote_code:
        check_loader_options(spec.loader_kwargs)
    with hub_kernels_allowed(spec.trust_remote_code):
        if spec.load_model is None:
            with loading(spec.files.path):
                return _load_gguf(spec) if is_gguf(spec.files.path) else _load(spec, gpus, with_tower)
        if spec.engine.quantize not in (None, *AT_LOAD):
            check_quantize(spec.files.path, spec.engine.quantize)
        custom = spec.load_model(**_loader_options(spec, gpus, None) | dict(spec.loader_kwargs))
    return _finish(custom, spec)


def load_with_tower_if_able(spec: ModelSpec) -> PreTrainedModel:
    """A tower that is missing or too large does not keep a model from reading text, if it has a class for that."""
    try:
        return load_transformers_model(spec, with_tower=True)
    except ModelLoadError as error:
        if spec.load_model or not _has_text_class(spec):
            raise
        reason = str(error)
    model = load_transformers_model(spec)
    logger.warning("Only this model's text is loaded, and not its tower. %s", reason)
    return model


def _has_text_class(spec: ModelSpec) -> bool:
    with loading(spec.files.path), hub_kernels_allowed(spec.trust_remote_code):
        kind = type(read_config(spec.files.path, spec.trust_remote_code))
        whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None)
        return whole is not None and transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole) is not whole


def check_config(path: Path, engine: EngineConfig, trust_remote_code: bool, *, must_generate: bool) -> None:
    """Raise what loading would, as far as `config.json` tells."""
    with loading(path), hub_kernels_allowed(trust_remote_code):
        config = read_config(path, trust_remote_code)
        if must_generate or not hasattr(config.get_text_config(), "vocab_size"):
            _auto_class(config, trust_remote_code)
            context_length(config, engine.max_model_len)
            if checkpoint_method(path) not in METHODS:
                with quietly():
                    stored_quantization(config, may_use_hub_kernels=trust_remote_code)


def empty_model(path: Path, trust_remote_code: bool, auto_class: Any = None) -> PreTrainedModel:
    """The model that would be loaded, without its weights. With no class given, it is one that generates."""
    with loading(path), hub_kernels_allowed(trust_remote_code), quietly():
        config = read_config(path, trust_remote_code)
        auto_class = auto_class or _auto_class(config, trust_remote_code)
        model: PreTrainedModel = _skeleton(auto_class, config, path, trust_remote_code)
        return model


def _load(spec: ModelSpec, gpus: list[int], with_tower: bool) -> PreTrainedModel:
    path = spec.files.path
    config = read_config(path, spec.trust_remote_code)
    auto_class = _auto_class(config, spec.trust_remote_code, with_tower=with_tower)
    options = _loader_options(spec, gpus, config) | dict(spec.loader_kwargs)
    on_gpu = bool(gpus) or options.get("device_map") not in (None, "auto", "cpu", {"": "cpu"})
    if quantization := check_quantize(path, spec.engine.quantize, on_gpu=on_gpu):
        return _load_quantized(spec, quantization, auto_class, config, options)
    with quietly():
        stored = stored_quantization(config, may_use_hub_kernels=spec.trust_remote_code and on_gpu)
    if getattr(stored, "dequantize", False):
        options.setdefault("quantization_config", stored)
    if "device_map" not in spec.loader_kwargs:
        _check_memory(spec, gpus, _skeleton(auto_class, config, path, spec.trust_remote_code), options["dtype"], stored)
    # Offloaded weights, and a quantiser's scales, are kept where `unmap` does not find them.
    if spec.files.may_change and ("device_map" in spec.loader_kwargs or (stays_quantized(stored) and not gpus)):
        options.setdefault("disable_mmap", not _is_one_gpu(options.get("device_map")))
    if spec.files.may_change and stored is None:  # Only the mapped reader knows the types of all quantisers' scales.
        options = _without_map(path) | options
    return _finish(from_pretrained(auto_class, path, options, may_stay_mapped=True), spec)


def _load_gguf(spec: ModelSpec) -> PreTrainedModel:
    """By transformers' own reader, with the weights widened."""
    path = spec.files.path
    num_weights = sum(math.prod(tensor.shape) for tensor in GgufFile(path).tensors.values())
    check_room_for_weights(4 * num_weights, "--backend ggml, whose llm.model keeps the file's types")
    options = {"gguf_file": path.name, "dtype": torch.float32, **spec.loader_kwargs}
    return _finish(from_pretrained(transformers.AutoModelForCausalLM, path.parent, options), spec)


def _without_map(path: Path) -> dict[str, bool]:
    """A mapped file that is overwritten ends the process. But without a map, transformers reads every file whole."""
    peak = 3 * sum(file.stat().st_size for file in path.glob("*.safetensors"))  # As stored, and widened to float32.
    return {"disable_mmap": True} if peak <= available_memory() else {}


def _is_one_gpu(device_map: object) -> bool:
    return isinstance(device_map, int) or str(device_map).startswith("cuda")


def _check_memory(spec: ModelSpec, gpus: list[int], skeleton: PreTrainedModel, dtype: object, stored: Any) -> None:
    quantize = spec.engine.quantize if spec.engine.quantize in AT_LOAD else None
    if stays_quantized(stored):
        num_bytes: float = stored_bytes(spec.files.path)
    else:
        dtype = dtype if isinstance(dtype, torch.dtype) else torch.bfloat16  # A loader's keyword may be `auto`.
        num_bytes = held_bytes(skeleton, dtype, quantize, on_gpu=bool(gpus))
    if stored is not None:
        cure = (
            "a smaller model" if stays_quantized(stored) else "a GGUF file or --backend vllm, which do not widen them"
        )
    elif quantize:
        cure = "a GGUF file or a smaller model: --quantize shrinks neither embeddings nor a mixture's experts"
    else:
        cure = "--quantize int8 or int4, a 16-bit --dtype or a smaller model"
    check_room_for_weights(num_bytes, cure, gpu_bytes=sum(gpu_allowance(gpus, spec.engine).values()) if gpus else None)


def _load_quantized(
    spec: ModelSpec, quantization: Quantization, auto_class: Any, config: PreTrainedConfig, options: dict[str, Any]
) -> PreTrainedModel:
    from openllm.runners.pytorch.quantized_model import load_quantized

    path = spec.files.path
    if hasattr(config, "quantization_config"):
        del config.quantization_config  # Or transformers and PEFT would look for another library's layers.
    skeleton = _skeleton(auto_class, config, path, spec.trust_remote_code)
    options = options | {"config": config, "dtype": torch.float32, "device_map": None}
    if (path / "generation_config.json").is_file():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(path)

    def build(tensors: dict[str, torch.Tensor]) -> Any:
        return from_pretrained(
            type(skeleton), path, options | {"state_dict": tensors}, may_stay_mapped=True
        )  # These are copies.

    model: PreTrainedModel = load_quantized(spec, quantization, skeleton, build).eval()
    return model


@contextlib.contextmanager
def loading(path: Path) -> Iterator[None]:
    """Turn whatever a loader raises into one line."""
    try:
        yield
    except OpenLLMException:
        raise
    except pickle.UnpicklingError as error:
        message = f"The pickled weights in {path} hold more than tensors, so they are not loaded. Use safetensors."
        raise ModelLoadError(message) from error
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise ModelLoadError(f"Memory ran out while loading {path}. Use --quantize or a smaller model.") from error
    except ImportError as error:
        advice = one_line(error).replace("pip install", pip_install())
        raise MissingDependencyError(f"{path} needs a package that is not installed: {advice}") from error
    except Exception as error:
        raise ModelLoadError(f"Cannot load {path}: {one_line(error)}") from error


def one_line(error: BaseException) -> str:
    return textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__


def read_config(path: Path, trust_remote_code: bool) -> PreTrainedConfig:
    if not (path / "config.json").is_file():
        raise ModelLoadError(f"{path} has no config.json, so it is not a transformers checkpoint.")
    stored = read_json(path / "config.json")
    model_type = stored.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" not in stored:
            raise UnsupportedError(
                f"transformers {transformers.__version__} does not know the architecture {model_type!r}. "
                f"Run `{pip_install('--upgrade', 'transformers')}`."
            )
        if not trust_remote_code:
            raise _needs_remote_code(model_type)
    is_trusted = bool(trust_remote_code)  # Never None, at which transformers would ask on the terminal.
    try:
        config = transformers.AutoConfig.from_pretrained(clean_folder(path), trust_remote_code=is_trusted)
    except ImportError:
        raise
    except Exception as error:
        raise ModelLoadError(f"Cannot load {path / 'config.json'}: {one_line(error)}") from error
    return cast(PreTrainedConfig, config)


def from_pretrained(
    auto_class: Any,
    path: Path,
    options: dict[str, Any],
    optional: tuple[str, ...] = (),
    *,
    may_stay_mapped: bool = False,
) -> Any:
    """Load with nothing unpickled but tensors, and with no weight left random but those named in `optional`."""
    fixed = {"weights_only": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if not (is_trusted := bool(options.get("trust_remote_code"))):
        options = built_in_implementations(path) | options | {"use_kernels": False}
    if not may_stay_mapped:
        options = _without_map(path) | options
    with quietly(), hub_kernels_allowed(is_trusted):
        model, report = auto_class.from_pretrained(None if "state_dict" in options else path, **options | fixed)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(optional)):
        raise ModelLoadError(
            f"{path} lacks {len(missing)} of {type(model).__name__}'s weights, such as {missing[0]}. "
            "It is incomplete, or a model of another kind."
        )
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise ModelLoadError(f"{path} is damaged: {name} is {tuple(stored)}, and config.json says {tuple(expected)}.")
    if not may_stay_mapped:
        unmap(model)
    return model


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the progress bar and the table of weights, whose faults we report ourselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if was_enabled:
            transformers.logging.enable_progress_bar()


def _needs_remote_code(model_type: str | None) -> ModelLoadError:
    return ModelLoadError(
        f"The architecture {model_type!r} runs the checkpoint's own code. If you trust it, pass --trust-remote-code."
    )


def _auto_class(config: PreTrainedConfig, trust_remote_code: bool, *, with_tower: bool = False) -> Any:
    with_vision = (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    choices = [
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
    ]
    remote = getattr(config, "auto_map", None) or {}
    if config.is_encoder_decoder:  # BART's decoder alone is a causal model too.
        del choices[0]
    choices.insert(0 if with_tower else len(choices), with_vision)
    if config.model_type in WRITE_NO_REPLY:
        message = f"A {config.model_type!r} model does not reply to a prompt of text and images. Choose another model."
        raise UnsupportedError(message, param="model")
    # BERT and its kin have a causal class, which gives nonsense unless the checkpoint was trained as a decoder.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        config.is_encoder_decoder or getattr(config, "is_decoder", False)
    )
    for auto_class, known in choices:
        if type(config) in known and not is_encoder:
            return auto_class
        if auto_class.__name__ in remote:
            if not trust_remote_code:
                raise _needs_remote_code(config.model_type)
            return auto_class
    raise UnsupportedError(
        f"A {config.model_type!r} model does not generate text from text. For embeddings or reranking, "
        "pass it as --embedding-model or --rerank-model."
    )


def has_tower(model: PreTrainedModel) -> bool:
    """False for the text's class of a vision model."""
    own: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(model.config), None)
    return isinstance(model, own) if own else model.is_remote_code()


def needs_images(model: PreTrainedModel) -> bool:
    """Whether it is a vision model that is no causal decoder, or that does not run on token ids alone."""
    config, model_class = model.config, type(model)
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or not has_tower(model):
        return False
    for_text: Any = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    if any(known.get(type(config), None) is model_class for known in for_text):
        return False
    _, *parameters = inspect.signature(model_class.forward).parameters.values()
    names = {each.name for each in parameters}
    required = {each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD}
    is_decoder = "input_ids" in names and bool(names & {"cache", "past_key_values"}) and not config.is_encoder_decoder
    return not is_decoder or bool(required - {"input_ids"}) or config.model_type in ONLY_WITH_IMAGES


def _loader_options(spec: ModelSpec, gpus: list[int], config: PreTrainedConfig | None) -> dict[str, Any]:
    engine = spec.engine
    if engine.tensor_parallel_size not in (None, 1):
        message = "The pt backend splits a model over GPUs by layers only. Omit --tensor-parallel-size."
        raise UnsupportedError(message, param="tensor_parallel_size")
    if (num_stages := engine.pipeline_parallel_size) > max(1, len(gpus)):
        message = f"--pipeline-parallel-size {num_stages} needs as many GPUs, and {len(gpus)} are in use. Omit it."
        raise UnsupportedError(message, param="pipeline_parallel_size")
    stored = cast("torch.dtype | None", config.dtype) if config else None
    # Weights that are about to be quantised are not widened first.
    dtype = choose_dtype(engine.dtype, stored, as_stored=bool(gpus) or engine.quantize in AT_LOAD)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": bool(spec.trust_remote_code)}
    if config and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft cap, and some releases drop it silently.
    if len(gpus) == 1:
        options["device_map"] = {"": gpus[0]}
    elif gpus:
        options |= {"device_map": "balanced", "max_memory": gpu_allowance(gpus, engine)}
    if gpus and engine.quantize in AT_LOAD:
        options["quantization_config"] = _bitsandbytes_config(engine.quantize, dtype)
    return options


def _bitsandbytes_config(quantize: str, dtype: torch.dtype) -> Any:
    import_optional("bitsandbytes")
    if quantize == "int8":
        # It would remark at every product that its input is not float16.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _skeleton(auto_class: Any, config: PreTrainedConfig, path: Path, trust_remote_code: bool) -> Any:
    """The model without its weights."""
    is_trusted = bool(trust_remote_code)
    options = {} if is_trusted else built_in_implementations(path)
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=is_trusted, **options)


def _finish(model: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise ModelLoadError(f"load_model must return a transformers model, not {type(model).__name__}.")
    if spec.engine.quantize in AT_LOAD and model.device.type == "cpu":
        from openllm.runners.pytorch.quantized_linear import quantize_linears

        quantize_linears(model, spec.files, spec.engine)
    if spec.files.may_change:
        if "disk" in (getattr(model, "hf_device_map", None) or {}).values():
            message = f"Some weights do not fit in memory, and would be read from {spec.files.path} for every token."
            raise ModelLoadError(f"{message} Serve a version that cannot change: run `openllm import` first.")
        unmap(model)
    stop_bitsandbytes_repacking(model)
    model.eval()
    return model
