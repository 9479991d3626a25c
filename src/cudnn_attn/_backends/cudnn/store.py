"""Where cuDNN's plans lie in the disk cache."""

from ... import _driver, _store
from .. import Sizes, Spec
from .frontend import import_frontend
from .specs import Recipe


def read(spec: Spec) -> bytes | None:
    return _store.read(_key(spec.recipe), spec.sizes)


def write(spec: Spec, payload: bytes) -> None:
    recipe = spec.recipe
    q, k = recipe.tensors[:2]
    contents = [
        f"cuDNN {recipe.gpu.cudnn_version} {'backward' if recipe.backward else 'forward'}",
        f"{recipe.kind} {str(recipe.dtype).removeprefix('torch.')}",
        f"{q.heads}/{k.heads} heads of {q.dim}",
        *(f"{name} {size}" for name, size in spec.sizes._asdict().items() if size),
    ]
    gpu = _driver.identity(recipe.device)
    _store.write(_key(recipe), payload, spec.sizes, gpu=gpu, contents=", ".join(contents))


def sizes_of(recipe: Recipe) -> list[Sizes]:
    found = _store.sizes_under(_key(recipe))
    return [Sizes(*sizes) for sizes in found if len(sizes) == len(Sizes._fields)]


def _key(recipe: Recipe) -> str:
    """The recipe holds cuDNN's version. Its device is left out, so that ranks share plans."""
    device, *rest = recipe
    return _store.key(_driver.identity(device), import_frontend().__version__, *rest)
