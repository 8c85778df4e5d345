from automc.config import load_config
from automc.core import Scheme
from automc.policies.methods import MethodContext, build_space
from automc.search_spaces import excluded_layers


def space_of(structure, allowed, costs, scheme=None):
    """The choices of layers, which need no model."""
    allowed = allowed.model_copy(update={"resolution": False, "low_rank": False})
    excluded = excluded_layers(structure.layers, allowed.exclude)
    return build_space(
        MethodContext(load_config({}), allowed, scheme or Scheme(), costs, structure, excluded, None, None)
    )
