import os
import subprocess
import sys

import pytest

from tests.compile_kernels import SHARES, sums_over_scattered_threads


@pytest.mark.parametrize("capability", SHARES)
def test_kernels_compile_and_fit_in_shared_memory(capability):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_kernels", "--share", str(capability)]
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "_linear_by_tiles" in result.stdout


@pytest.mark.parametrize(("axis", "is_scattered"), [(0, False), (1, True)])
def test_a_sum_over_scattered_threads_is_found(axis, is_scattered):
    ttgir = f"""
#linear = #ttg.linear<{{lane = [[0, 4], [16, 0], [32, 0], [64, 0], [0, 8]], warp = [[0, 16]]}}>
%1 = "tt.reduce"(%0) <{{axis = {axis} : i32}}> ({{
}}) : (tensor<128x128xf32, #linear>) -> tensor<128xf32>
"""
    assert sums_over_scattered_threads(ttgir) == is_scattered
