import pytest

from plait_proto import shard_pb2 as pb
from plait_server.pools import PoolSize
from plait_server.sequences import ProtocolError, Sequences

VERDICT = [pb.Verdict(step=0, slots=[0], nodes=[0])]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (pb.StepRequest(rows=[pb.Row(own_draft=0)]), "awaits the verdict"),
        (pb.StepRequest(verdicts=[pb.Verdict(step=5, slots=[0], nodes=[0])]), "no node 0 in step 5"),
        (pb.StepRequest(verdicts=[pb.Verdict(step=0, slots=[0], nodes=[1])]), "no node 1 in step 0"),
        (pb.StepRequest(verdicts=VERDICT, rows=[pb.Row(draft=pb.Draft(tokens=[1, 2], parents=[0, 0]))]), "chains"),
        (pb.StepRequest(verdicts=VERDICT, rows=[pb.Row(grammar_masks=[b"1"])]), "grammar"),
        (pb.StepRequest(admissions=[pb.Admission(slot=1, scoring=pb.Scoring(output_logprobs=True))]), "penalties"),
    ],
)
def test_a_step_that_cannot_be_run_exactly_is_refused(step, message):
    sequences = Sequences(PoolSize(2, 2, 1, 3))
    first = pb.StepRequest(admissions=[pb.Admission()], rows=[pb.Row(chunk=pb.Chunk(tokens=[4]), new_pages=[0])])
    (row,), _ = sequences.begin(first)
    sequences.finish(0, row, [9], [])
    with pytest.raises(ProtocolError, match=message):
        sequences.begin(step)
