"""The benchmark's method, on a simulated clock and a loader whose true rate is known."""

import random
import statistics
from collections import deque
from types import SimpleNamespace

import pytest

from common.cli import timing

BATCH_SIZE = 64
LOADER_RATE = 6000
START_SECONDS = 0.5  # of the workers, each time that a loop starts
COMPILE_SECONDS = 60


class Machine:
    """A clock, workers that deliver their batches in order, and a device that works off a queue."""

    def __init__(self, workers, depth, *, spread=0.0):
        self.now = 0.0
        self.workers = workers
        self.depth = depth  # batches that each worker may prepare ahead
        self.spread = spread  # of a batch's time, as a share of its mean
        self.random = random.Random(0)
        self.device_free_at = 0.0
        self.compiled = set()
        self.jobs = []  # the start and the end of each batch's loading

    def load(self):
        free_at = [self.now + START_SECONDS] * self.workers
        pending = deque()

        def order_batch(worker):
            mean_seconds = self.workers * BATCH_SIZE / LOADER_RATE
            start = max(self.now, free_at[worker])
            free_at[worker] = start + mean_seconds * self.random.gauss(1, self.spread)
            pending.append((worker, free_at[worker]))
            self.jobs.append((start, free_at[worker]))

        for worker in list(range(self.workers)) * self.depth:
            order_batch(worker)
        while True:
            worker, ready_at = pending.popleft()
            self.now = max(self.now, ready_at)
            order_batch(worker)
            yield

    def train(self, name, batches, model_rate):
        for _ in batches:
            if name not in self.compiled:
                self.compiled.add(name)
                self.now += COMPILE_SECONDS
            self.wait()  # the host runs one step ahead of the device
            self.device_free_at = self.now + BATCH_SIZE / model_rate
            yield

    def wait(self):
        self.now = max(self.now, self.device_free_at)

    def read_cpu_seconds(self):
        return sum(max(0, min(end, self.now) - start) for start, end in self.jobs)


@pytest.fixture
def simulate(monkeypatch):
    def create(*arguments, **options):
        machine = Machine(*arguments, **options)
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: machine.now))
        monkeypatch.setattr(timing, "_measure_cpu_seconds", machine.read_cpu_seconds)
        return machine

    return create


def measure_rates(machine, steps, model_rate):
    loops = {
        "input": machine.load,
        "model": lambda: machine.train("model", iter(int, 1), model_rate),
        "whole": lambda: machine.train("whole", machine.load(), model_rate),
    }
    config = SimpleNamespace(benchmark_steps=steps, benchmark_warmup_steps=2)
    ahead = machine.workers * machine.depth
    seconds = timing.time_interleaved(loops, config, machine.wait, ahead, workers=machine.workers)
    assert all(steps <= len(times) < steps + machine.workers for times in seconds.values())
    return {name: BATCH_SIZE / statistics.fmean(times) for name, times in seconds.items()}


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 12, 15, 31])
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_each_loop_is_read_at_its_true_rate(simulate, workers, depth):
    for steps in (6, 100, 400):
        for model_rate in (3000, 7000, 20_000):
            rates = measure_rates(simulate(workers, depth), steps, model_rate)
            truth = {"input": LOADER_RATE, "model": model_rate}
            truth["whole"] = min(LOADER_RATE, model_rate)
            assert rates == pytest.approx(truth, rel=0.05), (steps, model_rate)


@pytest.mark.parametrize("workers", [1, 4, 15, 31])
@pytest.mark.parametrize("depth", [2, 4])
def test_batches_of_uneven_cost_are_read_at_their_mean_rate(simulate, workers, depth):
    rates = measure_rates(simulate(workers, depth, spread=0.05), steps=400, model_rate=9000)
    assert rates["input"] == pytest.approx(LOADER_RATE, rel=0.05)
    assert rates["whole"] == pytest.approx(LOADER_RATE, rel=0.05)


@pytest.mark.parametrize("workers", [1, 2, 7, 12, 31])
def test_the_rate_for_each_core_is_one_workers(simulate, workers):
    machine = simulate(workers, depth=2)
    rate = timing.measure_rate_per_core(machine.load, BATCH_SIZE, workers=workers)
    assert rate == pytest.approx(LOADER_RATE / workers, rel=0.01)
