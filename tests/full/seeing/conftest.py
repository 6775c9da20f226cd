from tests.support.frameworks import no_tracing  # noqa: F401
from tests.support.sight import seer, sign, smolvlm  # noqa: F401
