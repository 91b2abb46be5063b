"""Adding the rest of a rule from its call of orthogonalize on, a batch of matrices at a time.

A matrix that is sharded is gathered to one rank, its *owner*, and the result is sent back. That
happens in *rounds*, in each of which every rank orthogonalizes one batch.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from itertools import accumulate, zip_longest
from typing import NamedTuple

from clopt._devices.device import Buffer
from clopt._dtypes import DType
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import maps, norm, orthogonalize
from clopt._ops.collectives import add_once
from clopt._ops.orthogonalize import Batch, Matrices, Settings, Workspace
from clopt._params.param import Param
from clopt._rules.calls import ARGUMENT, RESULT
from clopt._rules.passes import Pass
from clopt._tensors import arena
from clopt._tensors.layout import c_layout, c_order, dims_of, layout_of
from clopt._tensors.shards import Part, Ranks
from clopt._tensors.view import View


class Work(NamedTuple):
    """Weights that have the same passes and settings, and are sharded alike."""

    params: Sequence[Param]
    jobs: Sequence[Job]
    passes: Sequence[Pass]  # The first writes what is to be orthogonalized.
    settings: Settings


def matrices_of(param: Param) -> Matrices:
    """What is orthogonalized for this weight: its own part, or if it is gathered, all of it."""
    layout = param.weight.layout
    if param.is_gathered:
        layout = c_layout(param.whole_shape, layout.dtype)
    return Matrices.of(layout, param.rule.stacked)


def dtypes_of(plan: Plan, workspace: Workspace, param: Param) -> tuple[DType, DType]:
    """The dtypes of what is orthogonalized for this weight, and of the result."""
    dtype = workspace.products.dtype(plan.profile, param.rule.arithmetic)
    if not math.prod(param.whole_shape):
        return dtype, dtype
    # By the whole shape, so that a rank whose part is empty agrees with the others.
    whole = Matrices.of(c_layout(param.whole_shape, dtype), param.rule.stacked)
    return dtype, whole.dtype_of_runs(workspace.products, dtype) or dtype


def add_own(plan: Plan, workspace: Workspace, work: Work) -> None:
    """For matrices that this rank holds whole."""
    (first, *rest), products = work.passes, workspace.products
    pairs = [(param, job) for param, job in zip(work.params, work.jobs, strict=True) if job.units]
    if not pairs:
        return
    wide = first.kernel.arithmetic
    buffers, room = workspace.buffers(plan, dtype := products.dtype(plan.profile, wide))
    for batch in orthogonalize.batches([matrices_of(param) for param, _ in pairs], room, room[0]):
        jobs = [pairs[k][1] for k in batch.members]
        for job, view in zip(jobs, batch.places(buffers.target, dtype), strict=True):
            job.views[ARGUMENT] = view
        first.add(plan, jobs)
        name = first.kernel.operands[-1].name
        norms = [(job.views[name], job.fields["partials_count"]) for job in jobs]
        results = orthogonalize.add_batch(plan, products, buffers, batch, norms, work.settings)
        for job, view in zip(jobs, results, strict=True):
            job.views[RESULT] = view
        for each in rest:
            each.add(plan, jobs)


def rounds_of(
    weights: Sequence[Matrices], work: Sequence[int], ranks: int, room: tuple[int, int]
) -> list[list[Batch]]:
    """For each round, each rank's batch. The most work goes first, to the rank that has least."""
    loads = [(0, rank) for rank in range(ranks)]
    owned: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(weights)), key=work.__getitem__, reverse=True):
        load, rank = loads[0]
        owned[rank].append(index)
        heapq.heapreplace(loads, (load + work[index], rank))
    by_rank = [
        [
            batch._replace(members=[own[k] for k in batch.members])
            for batch in orthogonalize.batches([weights[k] for k in own], room, room[0])
        ]
        for own in owned
    ]
    return [list(batches) for batches in zip_longest(*by_rank, fillvalue=Batch([], []))]


class _Piece(NamedTuple):
    """One rank's part of one weight, in a message."""

    weight: int  # its index in the work
    part: Part


class _Messages:
    """What a rank sends to each rank, or receives from each, as it lies in one buffer."""

    def __init__(self, by_rank: Sequence[Sequence[_Piece]], dtype: DType) -> None:
        self._dtype, self._pieces = dtype, [piece for pieces in by_rank for piece in pieces]
        self.sizes = [sum(map(self._nbytes, pieces)) for pieces in by_rank]

    def _nbytes(self, piece: _Piece) -> int:
        nbytes = math.prod(piece.part.shape) * self._dtype.itemsize
        return nbytes + -nbytes % arena.ALIGNMENT

    def views(self, buffer: Buffer) -> list[tuple[_Piece, View]]:
        starts = accumulate(map(self._nbytes, self._pieces), initial=0)
        return [
            (piece, View((buffer,), start, layout=c_layout(piece.part.shape, self._dtype)))
            for piece, start in zip(self._pieces, starts, strict=False)
        ]


class _Box(IntEnum):
    """The four buffers for messages."""

    PARTS_OUT, PARTS_IN, RESULTS_OUT, RESULTS_IN = range(4)


class _Round(NamedTuple):
    own: Batch
    messages: tuple[_Messages, ...]  # for each `_Box`


class _Transfer:
    """An exchange among all ranks, which runs beside the commands between its start and its end."""

    def __init__(self, plan: Plan, start: Callable[[], Callable[[], None]]) -> None:
        self._endings: list[Callable[[], None]] = []
        add_once(plan, lambda: self._endings.append(start()))

    def add_end(self, plan: Plan) -> None:
        add_once(plan, lambda: self._endings.pop()())


class Gathering:
    """For matrices that are sharded. Every rank of their team must add the same ones."""

    def __init__(self, plan: Plan, workspace: Workspace, work: Work, team: Ranks) -> None:
        self._plan, self._products, self._work, self._team = plan, workspace.products, work, team
        self._wide = work.passes[0].kernel.arithmetic
        self._dtype, self._result_dtype = dtype, _ = dtypes_of(plan, workspace, work.params[0])
        self._buffers, _ = workspace.buffers(plan, dtype)
        self._parts = [param.shard.parts() for param in work.params if param.shard]
        weights = list(map(matrices_of, work.params))
        costs = [each.work(self._products, dtype, work.settings) for each in weights]
        room = workspace.room_for_gathered(plan, dtype)
        self._rounds = [*map(self._round, rounds_of(weights, costs, len(self._parts[0]), room))]
        sizes = [[sum(messages.sizes) for messages in each.messages] for each in self._rounds]
        self._mail = workspace.mail(plan.device, list(map(max, zip(*sizes, strict=True))))

    def _round(self, batches: Sequence[Batch]) -> _Round:
        """An owner gathers from the ranks of its own replica, and sends the result to all."""
        me, parts = self._team.rank, self._parts
        mine = [[_Piece(k, parts[k][me]) for k in batch.members] for batch in batches]
        theirs = [[_Piece(k, parts[k][r]) for k in batches[me].members] for r in range(len(mine))]

        def in_my_replica(by_rank: list[list[_Piece]]) -> list[list[_Piece]]:
            return [
                [p for p in pieces if parts[p.weight][rank].replica == parts[p.weight][me].replica]
                for rank, pieces in enumerate(by_rank)
            ]

        parts_sent = (_Messages(in_my_replica(each), self._dtype) for each in (mine, theirs))
        results = (_Messages(each, self._result_dtype) for each in (theirs, mine))
        return _Round(batches[me], (*parts_sent, *results))

    def add(self) -> None:
        """A round's products run while the next round's parts and the last one's results travel."""
        rounds, plan = self._rounds, self._plan
        arriving, returning = self._send_parts(rounds[0]), None
        for number, this in enumerate(rounds):
            arriving.add_end(plan)
            wholes = self._assemble(this)
            if number + 1 < len(rounds):
                arriving = self._send_parts(rounds[number + 1])
            results = self._orthogonalize(this, wholes)
            if returning:
                self._update(rounds[number - 1], returning)
            returning = self._send_results(this, results)
        assert returning
        self._update(rounds[-1], returning)

    def _send_parts(self, this: _Round) -> _Transfer:
        self._work.passes[0].add(self._plan, self._jobs(this, _Box.PARTS_OUT, ARGUMENT))
        return self._transfer(this, _Box.PARTS_OUT, _Box.PARTS_IN)

    def _assemble(self, this: _Round) -> list[View]:
        wholes = self._wholes(this, this.own.places(self._buffers.target, self._dtype), self._dtype)
        maps.add_pairs(self._plan, "copy", *self._pairs(this, _Box.PARTS_IN, wholes))
        return wholes

    def _orthogonalize(self, this: _Round, wholes: Sequence[View]) -> list[View]:
        if not wholes:
            return []
        norms = norm.add_each_norm(self._plan, wholes, self._wide)
        arguments = self._products, self._buffers, this.own, norms, self._work.settings
        return self._wholes(
            this, orthogonalize.add_batch(self._plan, *arguments), self._result_dtype
        )

    def _send_results(self, this: _Round, results: Sequence[View]) -> _Transfer:
        within_results, in_messages = self._pairs(this, _Box.RESULTS_OUT, results)
        maps.add_pairs(self._plan, "copy", in_messages, within_results)
        return self._transfer(this, _Box.RESULTS_OUT, _Box.RESULTS_IN)

    def _update(self, this: _Round, returning: _Transfer) -> None:
        returning.add_end(self._plan)
        jobs = self._jobs(this, _Box.RESULTS_IN, RESULT)
        for each in self._work.passes[1:]:
            each.add(self._plan, jobs, self._work.params[0].cuts)

    def _transfer(self, this: _Round, source: _Box, target: _Box) -> _Transfer:
        sent = self._mail[source], this.messages[source].sizes
        received = self._mail[target], this.messages[target].sizes
        start = partial(self._team.exchange, self._plan.device, *sent, *received)
        return _Transfer(self._plan, start)

    def _jobs(self, this: _Round, box: _Box, operand: str) -> list[Job]:
        """The jobs of the weights in these messages, each with its place there as an operand."""
        jobs = []
        for piece, view in this.messages[box].views(self._mail[box]):
            jobs.append(job := self._work.jobs[piece.weight])
            job.views[operand] = view
        return jobs

    def _wholes(self, this: _Round, places: Sequence[View], dtype: DType) -> list[View]:
        shapes = (self._work.params[k].whole_shape for k in this.own.members)
        pairs = zip(places, shapes, strict=True)
        return [at._replace(layout=c_layout(shape, dtype)) for at, shape in pairs]

    def _pairs(
        self, this: _Round, box: _Box, wholes: Sequence[View]
    ) -> tuple[list[View], list[View]]:
        """Each piece of these messages as it lies in its whole weight, and in the messages."""
        whole_of = dict(zip(this.own.members, wholes, strict=True))
        views = this.messages[box].views(self._mail[box])
        within = [_within(whole_of[piece.weight], piece.part) for piece, _ in views]
        return within, [view for _, view in views]


def _within(whole: View, part: Part) -> View:
    strides, dtype = whole.layout.strides, whole.layout.dtype
    layout = layout_of(part.shape, strides, dtype)
    offset = sum(start * stride for start, stride in zip(part.starts, strides, strict=True))
    dims = dims_of(layout, c_order(part.shape))
    return whole._replace(offset=whole.offset + offset, layout=layout, dims=dims)
