"""A process that builds each job it is sent, waits for the start, and times it."""

import pickle
import sys
from pkgutil import resolve_name
from time import perf_counter, process_time


def serve_requests() -> None:
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr

    def send_reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    while requests.peek(1):
        function, tasks, options, threads = pickle.load(requests)
        build = resolve_name(function)
        if torch := sys.modules.get("torch"):
            torch.set_flush_denormal(True)
            torch.set_num_threads(threads)
        workloads = [build(task, **options) for task in tasks]
        send_reply("ready")
        pickle.load(requests)
        wall, cpu = perf_counter(), process_time()
        results = [workload() for workload in workloads]
        send_reply((perf_counter() - wall, process_time() - cpu, results))


if __name__ == "__main__":
    serve_requests()
