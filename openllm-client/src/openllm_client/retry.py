"""When to try again, and how long to wait first."""

import random

from openllm_client.options import Options
from openllm_client.transport import TryAgain

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0


def delay_before_retry(failure: TryAgain, num_retries: int, options: Options) -> float | None:
    """The seconds to wait after `num_retries` earlier retries, or None to give up."""
    if num_retries >= options.max_retries:
        return None
    if failure.retry_after is not None:
        return failure.retry_after if failure.retry_after <= options.timeout else None
    # The jitter keeps callers that were refused together from returning together.
    return min(FIRST_DELAY * 2.0 ** min(num_retries, 16), LONGEST_DELAY) * random.uniform(0.75, 1.0)
