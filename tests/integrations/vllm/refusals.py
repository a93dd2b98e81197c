"""Runs in vLLM's environment. For each list of flags on standard input, prints the refusal."""

import json
import sys

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvboost import OptionError
from kvboost.integrations.vllm import KVBoostConnector


def refusal_of(flags):
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    try:
        KVBoostConnector(EngineArgs.from_cli_args(arguments).create_engine_config(), None, None)
    except OptionError as error:
        return str(error)
    return ""


print(json.dumps([refusal_of(flags) for flags in json.load(sys.stdin)]))
