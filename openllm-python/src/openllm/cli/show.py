"""`openllm show`."""

import json
from typing import TYPE_CHECKING, Any

import attrs
import click

from openllm.cli import terminal
from openllm.cli.flags import GroupedCommand, Output, given, output_flag, setting_flags
from openllm.cli.model_argument import chosen_model, model_argument
from openllm.cli.tables import readable_size, show_table
from openllm.settings import ModelSettings
from openllm_core.engine_config import EngineConfig

if TYPE_CHECKING:
    from openllm.forecast.forecast import Choice, Forecast

_FLAGS = (
    *("model_id", "model_version", "backend", "serialisation", "mmproj", "trust_remote_code"),
    *("dtype", "quantize", "runner", "threads", "device", "max_model_len", "kv_cache_size", "kv_cache_dtype"),
)


@click.command(cls=GroupedCommand)
@model_argument
@output_flag
@setting_flags(ModelSettings, EngineConfig, only=_FLAGS)
def show(model: str | None, model_id: str | None, output: Output, **settings: Any) -> None:
    """Say how a model would run here, before it is downloaded.

    It names the runner that would take it and, for each quantisation, the memory that it needs, whether that is free,
    and about how fast it would be.

    \b
      openllm show HuggingFaceTB/SmolLM3-3B
      openllm show ./model.gguf --max-model-len 16384
    """
    from openllm.forecast.forecast import forecast

    found = forecast(chosen_model(model, model_id), **given(settings))
    if output == "json":
        click.echo(json.dumps(attrs.asdict(found)))
    elif output == "porcelain":
        for each in found.choices:
            cells = (each.name, each.weight_bytes, each.fits, each.longest_context, _rough(each.tokens_per_s))
            click.echo("\t".join(map(str, cells)))
    else:
        _show_facts(found)
        _show_choices(found)


def _show_facts(found: "Forecast") -> None:
    where = f"{readable_size(found.download_bytes)} to download" if found.download_bytes else "on this machine"
    weights = f"{_count(found.num_weights)} weights"
    if found.kind == "generates" and found.num_active_weights < 0.7 * found.num_weights:
        weights += f" ({_count(found.num_active_weights)} for each token)"
    runner = f"the {found.runner} runner" if found.runner else f"the {found.backend} backend"
    runner = runner if found.runner or found.kind == "generates" else "transformers"
    machine = f"{readable_size(found.free_bytes)} of {'GPU memory' if found.device == 'gpu' else 'memory'} free"
    if found.bytes_per_s:
        threads = "1 thread reads" if found.num_threads == 1 else f"{found.num_threads} threads read"
        machine += f", and {threads} {_rough(found.bytes_per_s / 1e9)} GB/s"
    facts = {
        "Model": f"{found.model_id}, {where}",
        "Type": f"{found.model_type}, which {found.kind} text, with {weights}, up to {found.context_length:,} tokens",
        "Runs on": f"{runner} ({found.reason})" if found.reason else runner,
        "Machine": machine,
    }
    click.echo(terminal.harmless("".join(f"{name:9}{fact}\n" for name, fact in facts.items())))


def _show_choices(found: "Forecast") -> None:
    lengths = [f"AT {length:,}" for length in found.choices[0].needed_bytes]
    rows = [
        [
            each.name,
            *map(readable_size, (each.weight_bytes, *each.needed_bytes.values())),
            _verdict(each),
            _rough(each.tokens_per_s) or "-",
        ]
        for each in found.choices
    ]
    show_table(["WEIGHTS", "SIZE", *lengths, "FITS", "TOKENS/S"], rows)
    notes = ["AT is the weights, the buffers and the KV cache for one request of so many tokens."]
    if found.bytes_per_s:
        notes.append("Speeds are estimates, from a quick measurement of this machine as busy as it is now.")
    if found.bytes_per_s and found.kind == "generates":
        bound = "" if found.runner == "fused" else ", at best"
        prompt = f"A prompt is read at about {_rough(found.prompt_tokens_per_s)} tokens/s in floats."
        notes.append(f"TOKENS/S is for one short reply{bound}. {prompt}")
    click.echo(terminal.harmless("\n".join(["", *notes, *found.notes])))


def _verdict(choice: "Choice") -> str:
    return f"up to {choice.longest_context:,} tokens" if choice.fits == "shorter context" else choice.fits


def _rough(number: float | None) -> str:
    """Two digits, which is more than an estimate can promise."""
    return "" if number is None else f"{float(f'{number:.2g}'):.10g}"


def _count(number: int) -> str:
    return f"{number / 1e9:.3g}B" if number >= 999.5e6 else f"{number / 1e6:.3g}M"
