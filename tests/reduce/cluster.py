"""An executor that stands in for other processes."""

import pickle
from concurrent.futures import Executor, Future
from functools import partial


class Cluster(Executor):
    """Pickles tasks and results, and counts them as held here until the result is taken."""

    def __init__(self):
        self.tasks, self.held, self.most_bytes, self.most_tasks = [], {}, 0, 0

    def submit(self, *task):
        sent = pickle.dumps(partial(*task))
        received = pickle.dumps(pickle.loads(sent)())
        future = Future()
        future.result = lambda: self.held.pop(future) and pickle.loads(received)
        # A scheduler unpickles each task and keeps it, so that must not inflate it.
        self.tasks.append(max(len(sent), len(pickle.dumps(pickle.loads(sent)))))
        self.held[future] = len(sent) + len(received)
        self.most_bytes = max(self.most_bytes, sum(self.held.values()))
        self.most_tasks = max(self.most_tasks, len(self.held))
        return future
