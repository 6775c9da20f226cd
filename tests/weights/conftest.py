from tests.support.runners import make_runner, make_spec, tiny

__all__ = ["make_runner", "make_spec", "tiny"]
