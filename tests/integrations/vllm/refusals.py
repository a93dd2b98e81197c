"""Runs in vLLM's environment, and prints refusals: of another version, and of each list of flags.

The lists come on standard input. No server starts, since each would take a minute.
"""

import importlib
import json
import sys
from unittest.mock import patch

from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvboost import OptionError

MODULE, PARSER = "kvboost.integrations.vllm.connector", FlexibleArgumentParser()


def refusal_of(flags):
    try:
        connector = importlib.import_module(MODULE).KVBoostConnector
        config = EngineArgs.from_cli_args(PARSER.parse_args(flags)).create_engine_config()
        if "-cc.cudagraph_mode=FULL" in flags:  # which the CPU's platform has turned off
            config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
        connector(config, None, None)
    except OptionError as error:
        return str(error)
    return ""


EngineArgs.add_cli_args(PARSER)
with patch("vllm.__version__", "0.33.0"):
    of_version = refusal_of([])
print(json.dumps([of_version, *map(refusal_of, json.load(sys.stdin))]))
