"""All that the CLI can ask of a server. Results are the API's JSON documents."""

from edgefleet.client.admin import Admin
from edgefleet.client.cameras import Cameras
from edgefleet.client.devices import Devices
from edgefleet.client.monitoring import Monitoring
from edgefleet.client.releases import Releases
from edgefleet.client.remote import Remote
from edgefleet.client.rollouts import Rollouts
from edgefleet.client.samples import Samples
from edgefleet.client.wheels import Wheels


class Client(Admin, Cameras, Devices, Monitoring, Releases, Remote, Rollouts, Samples, Wheels):
    """A connection to a fleet server, made as `Client(url, token)`.

    Off loopback, `ca` is the path of the server's `tls/ca.pem`.
    """
