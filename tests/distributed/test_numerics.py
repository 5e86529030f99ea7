"""The CUDA settings are process-wide flags, which can be read without a GPU."""

import subprocess
import sys

PROGRAM = """
import torch
from tavae_dist.distributed.numerics import use_reproducible_numerics, use_tf32

def read_settings():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.rnn
    precisions = [backend.fp32_precision for backend in backends]
    return *precisions, torch.are_deterministic_algorithms_enabled()

with use_reproducible_numerics(torch.device("cuda")):
    with use_tf32(True):
        assert read_settings() == ("tf32", "tf32", True)
        assert torch.get_float32_matmul_precision() == "high"  # the value that torch.compile reads
    assert read_settings() == ("ieee", "ieee", True)

for statement in (
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
):
    exec(statement)
    expected = read_settings(), torch.get_float32_matmul_precision()
    with use_reproducible_numerics(torch.device("cuda")):
        assert read_settings() == ("ieee", "ieee", True)
    assert (read_settings(), torch.get_float32_matmul_precision()) == expected
"""


def test_tf32_is_limited_to_its_context_and_previous_settings_are_restored():
    process = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
