import hashlib
import random
from functools import reduce

from gemkiln_export.hub.digest import Digest


def test_it_equals_hashlib_at_every_length_and_wherever_the_bytes_are_cut():
    content = random.Random(0).randbytes(100_000)
    for length in [*range(200), len(content)]:
        cuts = [0, *sorted(random.Random(length).choices(range(length + 1), k=3)), length]
        pieces = map(content.__getitem__, map(slice, cuts, cuts[1:]))
        digest = reduce(Digest.extended, pieces, Digest())
        assert digest.hexdigest() == hashlib.sha256(content[:length]).hexdigest()
