"""libmla in transformers. Importing this adds `attn_implementation="libmla"`."""

from .. import require_version

require_version("transformers", "5.27")

from .attention import register
from .cache import LatentCache

__all__ = ["LatentCache"]

register()
