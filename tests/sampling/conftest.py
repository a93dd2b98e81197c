from tests.probes import probe_once  # noqa: F401
