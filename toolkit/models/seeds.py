"""Seeds that are derived rather than drawn, so that no random state has to be saved or shared."""

import hashlib


def seed_for(seed: int, *purpose: str | int) -> int:
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
