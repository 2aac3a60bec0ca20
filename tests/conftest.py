import os

from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

# On a busy machine numpy's threads mostly wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
