"""Run the real SGLang server on a CPU: `python -m sglang_cpu --model-path MODEL [SGLang's flags]`.

Every workaround that SGLang needs without a GPU is in this folder, and reaches only the server's
own processes. SGLang's files are not edited.
"""

import os
import sys
from pathlib import Path

_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --lora-backend torch_native "
    "--grammar-backend none --max-total-tokens 16384 --sleep-on-idle --skip-server-warmup"
)

if __name__ == "__main__":
    shards = int(sys.argv[sys.argv.index("--tp-size") + 1]) if "--tp-size" in sys.argv else 1
    cores = sorted(os.sched_getaffinity(0))
    paths = [str(Path(__file__).with_name("shim")), os.environ.get("PYTHONPATH", "")]
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(str(cores[i % len(cores)]) for i in range(shards)))
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", PYTHONPATH=os.pathsep.join(filter(None, paths)))
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")  # seeded sampling would be compiled
    os.environ.update(SGLANG_NCCL_SO_PATH=os.devnull)  # finding the NCCL of a CUDA torch, shards would try to use it
    os.environ.update(SGLANG_MAMBA_CONV_DTYPE="float32")  # else an fp32 Qwen3.5 keeps its last inputs in bf16
    os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *_FLAGS.split(), *sys.argv[1:]])
