"""The cipher that keeps a worker's answers out of a pod's log."""

from hypothesis import given
from hypothesis import strategies as st

from runner.worker.mask import Mask


@given(st.binary(min_size=1, max_size=50), st.lists(st.sampled_from([0, 1, 999, 65535, 65536, 140_000]), max_size=5))
def test_the_bytes_come_back_however_they_were_cut(unit, sizes):
    pieces, mask = [(unit * size)[:size] for size in sizes], Mask("key")
    assert Mask("key").apply(b"".join(map(mask.apply, pieces))) == b"".join(pieces)


def test_no_part_of_a_key_stream_is_used_twice():
    first, second = Mask("one"), Mask("two")
    stream = b"".join(mask.apply(bytes(100_000)) for mask in (first, first, second))
    assert len({stream[at : at + 16] for at in range(0, len(stream), 16)}) == len(stream) // 16
