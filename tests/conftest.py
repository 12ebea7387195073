import os

from gaudi_serve.kernels import cuda

# Tests run side by side, and torch's idle threads would spin against each other's work.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Triton reads this when it is imported, which torch may do at any time.
if not cuda.plugin.count():
    os.environ["TRITON_INTERPRET"] = "1"
