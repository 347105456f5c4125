"""What a device tells the server about itself: its hardware, and what its agent can do."""

from importlib.metadata import version
from importlib.util import find_spec

from msgspec.structs import replace

from edgefleet_ota.agent_release import this_platform
from edgefleet_ota.formats import CODE, FEATURES, SEALED, SOUND, TEXT, installed_plugin_features
from edgefleet_ota.messages import Hello, Protection
from edgefleet_targets.capabilities import Capabilities


def make_hello(
    name: str, labels: dict[str, str], capabilities: Capabilities, *, allow_code: bool = False
) -> Hello:
    optional = {TEXT: find_spec("tokenizers"), SOUND: find_spec("av"), CODE: allow_code}
    lacking = {it for it, has in optional.items() if not has} | {SEALED}
    features, own = (
        tuple(sorted(FEATURES - lacking | installed_plugin_features())),
        version("edgefleet"),
    )
    return Hello(name, labels, own, features, capabilities, platform=this_platform())


def with_protection(hello: Hello, protection: Protection, *, can_seal_models: bool) -> Hello:
    features = (*hello.features, *[SEALED] * can_seal_models)
    return replace(hello, features=features, protection=protection)
