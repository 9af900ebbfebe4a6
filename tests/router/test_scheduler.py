"""The scheduler against a shard of plain integers, whose samples hash what its pages hold."""

import random

import pytest

from plait_proto import shard_pb2 as pb
from plait_router.acceptance import Draft, accepted_path
from plait_router.completion import Completion
from plait_router.generation import Request
from plait_router.scheduler import Capacity, Scheduler, share_budget
from plait_router.speculation.adaptive import AdaptivePolicy
from plait_router.text.output import Output
from plait_server.pools import PoolSize
from plait_server.sequences import Sequences

PAGE = 4


def next_token(text):
    return hash(tuple(text)) % 3


class IntegerShard:
    def __init__(self, capacity):
        self.sequences = Sequences(PoolSize(capacity.slots, capacity.pages, 99, capacity.draft_size + 1), 3)
        self.table, self.cache = {}, {}

    def step(self, step):
        rows, entries = self.sequences.begin(step)
        self.table |= {(slot, index): page for slot, index, page in entries}
        reply = pb.StepReply(number=step.number)
        for row in rows:
            end, depth = row.start + len(row.tokens), row.next_draft_depth
            places = [(self.table[row.slot, p // PAGE], p % PAGE) for p in range(end + depth)]
            self.cache |= zip(places[row.start :], row.tokens + [-1] * depth, strict=True)
            text, root = [self.cache[place] for place in places[:end]], end - row.samples
            paths = [[token for node, token in enumerate(text[root:]) if mask >> node & 1] for mask in row.lineage]
            sampled = [next_token(text[:root] + path) for path in paths]
            if sampled:
                kept = paths[accepted_path(Draft(tuple(text[root + 1 :]), tuple(row.parents)), sampled)[-1]]
                self.cache |= zip(places[root:], kept, strict=False)
            draft = pb.Draft(tokens=[0, 1, 2][:depth], parents=range(depth), chances=[0.5, 0.3, 0.2][:depth])
            self.sequences.finish(step.number, row, sampled, draft)
            reply.rows.add(sampled=sampled, next_draft=draft)
        return reply


def completion(prompt, max_tokens):
    request = Request(tuple(prompt), max_tokens)
    return Completion(request, Output(request, None, frozenset()))


def started(capacity, *completions, policy=None):
    scheduler, shard = Scheduler(capacity, policy), IntegerShard(capacity)
    for each in completions:
        scheduler.add(each)
    return scheduler, shard


@pytest.mark.parametrize(
    ("draft_size", "shard_drafts", "adaptive"),
    [(0, False, False), (3, False, False), (3, True, False), (5, False, True), (5, True, True)],
)
def test_arrivals_cancellations_and_preemptions_leak_nothing_and_change_no_token(draft_size, shard_drafts, adaptive):
    rng, capacity = random.Random(0), Capacity(4, 14, PAGE, 7, draft_size, shard_drafts)
    policy = AdaptivePolicy(draft_size, 3 * shard_drafts, "cuda") if adaptive else None
    (scheduler, shard), live, finished, admissions, arrivals = started(capacity, policy=policy), [], 0, 0, 0
    for tick in range(4000):
        if tick < 3500 and len(live) < 7 and rng.random() < 0.2:
            live.append(completion(rng.choices(range(3), k=rng.randint(1, 20)), rng.randint(1, 33)))
            scheduler.add(live[-1])
            arrivals += 1
        step = scheduler.plan()
        if live and rng.random() < 0.01:  # while the step is in flight
            scheduler.remove(live.pop(rng.randrange(len(live))))
        if step is None:
            continue
        admissions += len(step.admissions)
        assert sum(len(row.chunk.tokens) for row in step.rows) <= capacity.prefill_tokens
        for done in (each for each in scheduler.apply(shard.step(step)) if each.finish_reason):
            live.remove(done)
            finished += 1
            text = list(done.request.prompt)
            for _ in range(done.request.max_tokens):
                text.append(next_token(text))
            assert done.tokens == text
    assert not live
    assert (scheduler.slots.free, scheduler.pages.free) == (capacity.slots, capacity.pages)
    assert finished > 100
    assert admissions > arrivals, "nothing was preempted"


def test_a_long_prompt_stops_neither_a_stream_nor_a_short_prompt():
    stream, long, short = completion([1], 50), completion([1] * 200, 1), completion([2] * 3, 5)
    scheduler, shard = started(Capacity(4, 99, PAGE, 8), stream)
    scheduler.apply(shard.step(scheduler.plan()))
    scheduler.add(long)
    assert scheduler.apply(shard.step(scheduler.plan())) == [stream]
    scheduler.add(short)
    assert scheduler.apply(shard.step(scheduler.plan())) == [stream, short]


def test_a_request_cancelled_during_prefill_gives_its_slot_to_the_next_step():
    long, queued = completion([1] * 200, 1), completion([2], 1)
    scheduler, shard = started(Capacity(1, 99, PAGE, 8), long, queued)
    step = scheduler.plan()
    scheduler.remove(long)
    assert scheduler.apply(shard.step(step)) == []
    assert scheduler.apply(shard.step(scheduler.plan())) == [queued]
    assert scheduler.plan() is None


def test_the_oldest_prompt_gets_half_the_budget_and_the_shortest_the_rest():
    assert share_budget([100], 10) == [10]
    assert share_budget([100, 50, 3], 10) == [5, 2, 3]
    assert share_budget([2, 50], 10) == [2, 8]
    assert share_budget([5, 1], 1) == [1, 0]
