import os
import subprocess
import sys

IMPORTS = """
from toolkit.upstream.startup import calm_libraries
calm_libraries()
import deepspeed, kernels, peft, torchao
try:
    kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1)
except Exception:
    print("no kernel")
"""


def test_imports_print_nothing_and_ask_the_hub_for_no_kernel(web):
    asked = []
    web.folder = type("Spy", (), {"__truediv__": lambda _, path: asked.append(path)})()
    environment = {name: value for name, value in os.environ.items() if name not in ("LOCAL_KERNELS", "WANDB_MODE")}
    result = subprocess.run(
        [sys.executable, "-c", IMPORTS], env=environment | {"HF_ENDPOINT": web.url}, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr, asked) == ("no kernel\n", "", [])
