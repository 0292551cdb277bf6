"""Each sync method into the real SGLang, for the families that it runs on a CPU with code of their own."""

import pytest
from test_check_gpu import check_gpu, report


@pytest.mark.slow
def test_replies_have_the_log_probs_of_the_saved_adapter(tmp_path):
    patterns = [f"sglang/{family}/*" for family in ("qwen3_moe", "qwen3_5", "gemma3")]
    _, checks = check_gpu(tmp_path, "--device", "cpu", "--only", *patterns)
    assert [verdict for verdict, _ in checks.values()] == ["ok"] * 9, report(tmp_path)
