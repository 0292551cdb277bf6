"""Each sync method into the real SGLang, for the families that it runs on a CPU with code of their own."""

import pytest
from test_check_gpu import check_gpu, report


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gemma3"])
def test_replies_have_the_log_probs_of_the_saved_adapter(family, tmp_path):
    _, checks = check_gpu(tmp_path, "--device", "cpu", "--only", f"sglang/{family}/*")
    assert [verdict for verdict, _ in checks.values()] == ["ok"] * 3, report(tmp_path)
