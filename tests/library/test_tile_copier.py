import os
import subprocess

import numpy as np

from tests.helpers import ROOT, needs_cuda_tools


@needs_cuda_tools
def test_copiers_swizzle_as_tma_does_and_split_the_tile_between_threads(tmp_path):
    flags = ["-std=c++20", "-fno-strict-aliasing", f"-I{ROOT / 'ffi/include'}"]
    source = ROOT / "tests/library/tile_copier_on_host.cc"
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, source, "-o", tmp_path / "run"], check=True
    )
    printed = np.array(subprocess.check_output([tmp_path / "run"]).split(), int)
    tile, copied_out = printed[:1024].reshape(16, 8, 8), printed[1024:].reshape(16, 72)

    matrix = np.arange(1, 16 * 72 + 1).reshape(16, 72)
    row, piece = np.indices((16, 8))
    np.testing.assert_array_equal(tile[row, piece ^ row % 8], matrix[:, :64].reshape(16, 8, 8))

    row, column = np.indices(matrix.shape)
    owned_by_thread_1 = (row % 8 == 1) & (column // 2 % 4 == 0)
    np.testing.assert_array_equal(
        copied_out, np.where(owned_by_thread_1 | (column >= 64), 0, matrix)
    )
