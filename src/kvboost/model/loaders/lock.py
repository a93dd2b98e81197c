"""The lock under which models are loaded and engines are built.

While `transformers` builds a model, it changes torch's default dtype and patches functions for the
whole process. Two threads that do so at once restore each other's changes in the wrong order.
"""

from threading import RLock

LOADING = RLock()
