"""A model's version is a digest of its files and its number format. A GPU rounds weights in its own way, so there the
digest has a suffix: other weights get another version, and it still shows that they are the same model."""

import hashlib
from collections.abc import Iterable

ROUNDED_BY_A_GPU = "-gpu"


def version_of(ingredients: Iterable[str]) -> str:
    return hashlib.sha256("".join(ingredients).encode()).hexdigest()[:12]


def version_with(version: str, addition: bytes) -> str:
    """Of a model together with something else that decides its answers, such as an adapter."""
    digest = version.removesuffix(ROUNDED_BY_A_GPU)
    return hashlib.sha256(digest.encode() + addition).hexdigest()[: len(digest)] + version[len(digest) :]


def are_one_model(version: str | None, other: str | None) -> bool:
    """Whether two versions differ at most in the kind of device that has rounded their weights."""
    return (version or "").removesuffix(ROUNDED_BY_A_GPU) == (other or "").removesuffix(ROUNDED_BY_A_GPU)
