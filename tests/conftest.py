import os

# Tests run side by side, and torch's idle threads would spin against each other's work.
os.environ.setdefault("OMP_NUM_THREADS", "1")
