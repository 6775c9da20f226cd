"""Makes the catalog of `openllm serve`, in the worker that serves it."""

import importlib
import logging
import os

import numba

from openllm.kernels.team import share_teams
from openllm.machine.heap import use_one_heap
from openllm.machine.memory import default_budget
from openllm.server.catalog.catalog import Catalog
from openllm.server.catalog.models_file import read_models_file
from openllm.server.catalog.settings import ServeSettings
from openllm.server.catalog.survey import Survey
from openllm.settings import ModelSettings
from openllm.turns import share_cores
from openllm_core.engine_config import EngineConfig
from openllm_core.settings import fields_of

logger = logging.getLogger("openllm.server")


def open_catalog(settings: ServeSettings) -> Catalog:
    own = settings.catalog
    budget, shared = own.memory_budget or default_budget(), settings.shared_keywords
    _clear_variables()
    use_one_heap()
    share_cores()
    share_teams()
    _warm_up()
    survey = Survey(read_models_file(own.models_file), shared, own, budget)
    survey.download()
    logger.info("Loaded models may take %.1f GiB of memory together.", budget / 2**30)
    return Catalog(survey.offers(), settings.server, own.updated(memory_budget=budget), survey.offers)


def _warm_up() -> None:
    """Spare the first load its imports, most of which Numba makes only when it first runs something."""
    importlib.import_module("openllm.backends.pt.backend")
    numba.njit(lambda: 0)()


def _clear_variables() -> None:
    """Each `LLM` would read them, whether they suit it or not. The engine's are among the shared keywords by now."""
    for group in (ModelSettings, EngineConfig):
        for variable in (variable for field in fields_of(group).values() for variable in field.variables):
            if os.environ.pop(variable, None) and group is ModelSettings:
                logger.warning("Ignoring %s, which is for one model: set it in the file of --models.", variable)
