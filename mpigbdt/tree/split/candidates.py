"""Candidate bins, which may contain a better split than any at a bin edge, and the selection among them."""

from typing import Annotated

from mpigbdt.compiled.kernel import helper
from mpigbdt.compiled.types import Array, ArraySpec, Ints
from mpigbdt.tree.records import Splits, make_record_dtype

CANDIDATE = make_record_dtype(
    batch_index=int,  # the index of its node in the batch
    column=int,
    start_code=int,
    stop_code=int,
    row_count=int,
    score_bound=float,  # an upper bound on the score of a split inside the bin
    prefix_gradient=int,  # the sums over the non-missing values in earlier bins
    prefix_hessian=int,
    prefix_count=int,
    missing_gradient=int,  # the sums over the node's missing values
    missing_hessian=int,
    missing_count=int,
)

Candidates = Annotated[Array, ArraySpec([CANDIDATE])]
Candidates2D = Annotated[Array, ArraySpec([CANDIDATE], 2)]


@helper
def prune_candidates(candidates: Candidates, candidate_count: int, splits: Splits) -> int:
    """Remove the candidates that cannot reach the score of `splits` [batch index], in place.

    Return the number that remain of the first `candidate_count`, or NONE if `candidate_count` is NONE.
    """
    remaining_count = min(candidate_count, 0)
    for index in range(candidate_count):
        candidates[remaining_count] = candidates[index]
        remaining_count += candidates[index].score_bound >= splits[candidates[index].batch_index].score
    return remaining_count


@helper
def select_candidates(
    worker_candidates: Candidates2D,
    candidate_counts: Ints,
    splits: Splits,
    node_offsets: Ints,
    selected_candidates: Candidates,
) -> int:
    """Copy the candidates that can reach the score of `splits` to `selected_candidates`, sorted by node.

    `worker_candidates` is [worker, candidate] with the lengths `candidate_counts`, and `splits` is [batch
    index]. `node_offsets` is scratch memory. Return the number of selected candidates.
    """
    for batch_index in range(splits.size + 1):
        node_offsets[batch_index] = 0
    for worker_index in range(candidate_counts.size):
        for candidate in worker_candidates[worker_index, : candidate_counts[worker_index]]:
            node_offsets[candidate.batch_index + 1] += (
                candidate.score_bound >= splits[candidate.batch_index].score
            )
    for batch_index in range(splits.size):
        node_offsets[batch_index + 1] += node_offsets[batch_index]
    for worker_index in range(candidate_counts.size):
        for candidate in worker_candidates[worker_index, : candidate_counts[worker_index]]:
            if candidate.score_bound >= splits[candidate.batch_index].score:
                selected_candidates[node_offsets[candidate.batch_index]] = candidate
                node_offsets[candidate.batch_index] += 1
    return node_offsets[splits.size]
